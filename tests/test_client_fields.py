"""What real clients send: prefills, tools that they run themselves, and fields about thinking and ids."""

import json

import pytest
from fake_worker import PROMPT_IDS, ids
from gateway_process import HELLO, events
from real_templates import make_tokenizer, render, source
from scripted_model import extends, tool_call
from test_clients import anthropic_client, both_ways, message, openai_client, respond

MORE = {"role": "user", "content": "More"}


def assistant(text):
    return {"role": "assistant", "content": text}


def last_prompt(gateway, model):
    return model.tokenizer.decode(gateway.traces()[-1]["prompt_token_ids"])


def answer(gateway, dialect, messages):
    if dialect == "messages":
        return message(anthropic_client(gateway), True, messages=messages).content[0].text
    if dialect == "responses":
        return respond(openai_client(gateway), True, input=messages).output_text
    return gateway.chat(messages=messages).json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
@pytest.mark.parametrize("template", ["qwen3", "llama3_2"])
def test_a_prefill_is_context_and_the_conversation_goes_on_from_it(scripted, dialect, template):
    gateway, model = scripted([" is able", " too", "ok"], template)
    messages = [*HELLO, assistant("The table")]
    assert answer(gateway, dialect, messages) == " is able"
    assert last_prompt(gateway, model) == render(model.tokenizer, messages, False, continue_final_message=True)
    messages = [*HELLO, assistant("The table is able"), MORE]
    assert answer(gateway, dialect, [*messages, assistant("This")]) == " too"
    answer(gateway, dialect, [*messages, assistant("This too"), MORE])
    model.assert_one_row(gateway.traces())


def test_a_prefill_may_begin_the_thinking(scripted):
    gateway, model = scripted([" so.</think>Yes", "ok", "ok"])
    reply = gateway.chat(messages=[*HELLO, assistant("<think>\nIt is")]).json()["choices"][0]["message"]
    assert (reply["reasoning_content"], reply["content"]) == (" so.", "Yes")
    assert last_prompt(gateway, model).endswith("assistant\n<think>\nIt is")
    gateway.chat(messages=[*HELLO, {**reply, "reasoning_content": "It is so."}, MORE])
    assert extends(*reversed(gateway.traces()))

    gateway.chat(messages=[*HELLO, assistant("")])
    assert last_prompt(gateway, model) == render(model.tokenizer, HELLO)


def test_a_prefill_may_begin_a_call(scripted):
    gateway, _ = scripted(['"add", "arguments": {}}</tool_call>', "ok", "and so on"])
    request = {"messages": [*HELLO, assistant('<tool_call>\n{"name": ')], "tools": [{"function": {"name": "add"}}]}
    reply = gateway.chat(**request).json()["choices"][0]["message"]
    assert reply["tool_calls"][0]["function"]["name"] == "add"
    gateway.chat(**request | {"messages": [*HELLO, reply, {"role": "tool", "content": "3"}]})
    assert extends(*reversed(gateway.traces()))

    assert gateway.chat(**request).json()["choices"][0]["message"]["content"] == "and so on"
    refusal = gateway.chat(**request, tool_choice="required", continue_final_message=True)
    assert "cannot be combined" in refusal.json()["error"]["message"]


def test_a_last_message_is_no_prefill_if_the_model_ended_it_or_the_client_says_so(scripted):
    gateway, model = scripted(["One", "Two", "Three"])
    gateway.chat()
    for text, fields in [("One", {}), ("Other", {"continue_final_message": False})]:
        gateway.chat(messages=[*HELLO, assistant(text)], **fields).raise_for_status()
        assert last_prompt(gateway, model).endswith(f"{text}<|im_end|>\n<|im_start|>assistant\n")
    assert extends(gateway.traces()[1], gateway.traces()[0])


@pytest.mark.parametrize("dialect", ["responses", "messages"])
def test_a_worker_is_asked_to_continue_a_prefill(gateway, worker, dialect):
    answer(gateway, dialect, [*HELLO, assistant("The")])
    assert (worker.requests[0]["continue_final_message"], worker.requests[0]["add_generation_prompt"]) == (True, False)


PATCH = {"type": "update_file", "path": "a.txt", "diff": "@@\n-a\n+b\n"}
PRINTED = [{"stdout": "42\n", "stderr": "", "outcome": {"type": "exit", "exit_code": 3}}]
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "SELECT .*"}


@both_ways
@pytest.mark.parametrize(
    ("tool", "arguments", "field", "result", "shown"),
    [
        ({"type": "shell"}, {"commands": ["ls"]}, "action", {"output": PRINTED}, "42\n[exit code 3]"),
        ({"type": "local_shell"}, {"command": ["ls"]}, "action", {"output": "42"}, "\n42\n"),
        (
            {"type": "apply_patch"},
            PATCH,
            "operation",
            {"status": "failed", "output": "No a"},
            "The patch failed.\nNo a",
        ),
        (
            {"type": "custom", "name": "sql", "format": GRAMMAR},
            {"input": 'SELECT "a"'},
            None,
            {"output": "42"},
            "SELECT .*",
        ),
    ],
)
def test_a_responses_tool_that_the_client_runs_comes_back_in_its_own_form(
    scripted, stream, tool, arguments, field, result, shown
):
    name = tool.get("name", tool["type"])
    gateway, model = scripted([tool_call(name, json.dumps(arguments)), "ok"])
    client = openai_client(gateway)
    (item,) = respond(client, stream, input=HELLO, tools=[tool]).output
    sent = item.model_dump()
    type(item).model_validate(sent)
    assert item.type == ("custom_tool_call" if name == "sql" else f"{name}_call")
    assert arguments.items() <= (sent[field] if field else sent).items()

    output = {"type": f"{item.type}_output", "call_id": item.call_id, **result}
    respond(client, stream, input=[*HELLO, sent, output], tools=[tool])
    assert f'"name": "{name}"' in model.tokenizer.decode(gateway.traces()[0]["prompt_token_ids"])
    assert shown in last_prompt(gateway, model) and not any("ignored" in it["metadata"] for it in gateway.traces())
    model.assert_one_row(gateway.traces())


def test_a_shell_that_only_openai_could_run_is_noted(scripted):
    gateway, _ = scripted(["ok"])
    respond(
        openai_client(gateway), False, input=HELLO, tools=[{"type": "shell", "environment": {"type": "container_auto"}}]
    )
    assert gateway.traces()[0]["metadata"]["ignored"] == ["tool shell"]


def test_a_custom_tool_of_chat_completions(scripted):
    gateway, model = scripted([' {"input": "SELECT 1"}}\n</tool_call>', "ok"])
    chat, tool = openai_client(gateway).chat.completions, {"type": "custom", "custom": {"name": "sql"}}
    reply = chat.create(model="m", messages=HELLO, tools=[tool], tool_choice=tool).choices[0].message
    (call,) = reply.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "sql", "SELECT 1")
    chat.create(
        model="m", messages=[*HELLO, reply, {"role": "tool", "tool_call_id": call.id, "content": "1"}], tools=[tool]
    )
    model.assert_one_row(gateway.traces())


def test_anthropics_bash_and_editor_reach_the_model_with_their_types(scripted):
    values = {"command": "view", "path": "12", "view_range": "[1, 5]"}
    call = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    call = f"Hm.</think><tool_call>\n<function=str_replace_based_edit_tool>\n{call}</function>\n</tool_call>"
    gateway, model = scripted([call], "qwen3_6")
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
    ]
    use = message(anthropic_client(gateway), False, messages=HELLO, tools=tools).content[-1]
    assert (use.type, use.input) == ("tool_use", {**values, "view_range": [1, 5]})
    assert '"restart"' in last_prompt(gateway, model) and not gateway.traces()[0]["metadata"]


@pytest.mark.parametrize(
    ("template", "fields", "variables", "ignored"),
    [
        ("gptoss", {"reasoning_effort": "high"}, {"reasoning_effort": "high"}, None),
        (
            "gptoss",
            {"reasoning_effort": "high", "chat_template_kwargs": {"reasoning_effort": "low"}},
            {"reasoning_effort": "low"},
            None,
        ),
        ("qwen3", {"reasoning_effort": "none"}, {"enable_thinking": False}, None),
        ("qwen3", {"enable_thinking": False}, {"enable_thinking": False}, None),
        ("gemma4_v5", {"reasoning_effort": "low"}, {"enable_thinking": True}, ["reasoning effort"]),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, {"reasoning_effort": "high"}, None),
        ("mistral_medium_3_5", {"reasoning_effort": "medium"}, {}, ["reasoning effort"]),
        ("llama3_2", {"enable_thinking": True}, {}, ["enable_thinking"]),
    ],
)
def test_wishes_about_thinking_reach_the_template_or_are_noted(scripted, template, fields, variables, ignored):
    gateway, model = scripted(["ok"], make_tokenizer(source(template)))
    gateway.chat(**fields).raise_for_status()
    expected = render(model.tokenizer, HELLO, **variables)
    assert last_prompt(gateway, model) == expected and gateway.traces()[0]["metadata"].get("ignored") == ignored
    assert not variables or expected != render(model.tokenizer, HELLO)


def test_each_dialect_can_set_the_effort(scripted):
    gateway, model = scripted(["ok"] * 2, make_tokenizer(source("gptoss")))
    respond(openai_client(gateway), False, input=HELLO, reasoning={"effort": "low"})
    assert "Reasoning: low" in last_prompt(gateway, model)
    message(anthropic_client(gateway), False, messages=HELLO, output_config={"effort": "high"})
    assert "Reasoning: high" in last_prompt(gateway, model)


def test_fields_that_cannot_change_a_reply_are_accepted(scripted):
    gateway, _ = scripted(["ok"])
    fields = {"add_generation_prompt": True, "continue_final_message": False, "add_special_tokens": False}
    fields |= {
        "skip_special_tokens": True,
        "min_tokens": 0,
        "ignore_eos": False,
        "stop_token_ids": [],
        "extra_body": {},
    }
    gateway.chat(**fields, priority=3, request_id="r1", unheard_of=None).raise_for_status()
    assert "unheard_of" in gateway.chat(unheard_of=1).json()["error"]["message"]


def returned_ids(response):
    """The prompt's ids and the reply's, from a whole reply or a stream."""
    bodies = events(response)[:-1] if response.text.startswith("data") else [response.json()]
    choices = [choice for body in bodies for choice in body["choices"]]
    prompts = [it["prompt_token_ids"] for it in bodies + choices if "prompt_token_ids" in it]
    return prompts, [id for choice in choices for id in choice.get("token_ids", [])]


@both_ways
@pytest.mark.parametrize(
    ("route", "body"), [("chat/completions", {"messages": HELLO}), ("completions", {"prompt": "Hi"})]
)
def test_token_ids_are_returned_only_if_they_are_asked_for(scripted, gateway, stream, route, body):
    rendering, model = scripted(["<think>Hm é.</think>ab"] * 2)
    for server in [gateway, rendering]:
        url, request = f"/sessions/s/v1/{route}", {**body, "stream": stream}
        assert returned_ids(server.http.post(url, json=request)) == ([], [])
        returned = returned_ids(server.http.post(url, json={**request, "return_token_ids": True}))
        trace = server.traces()[-1]
        assert returned == ([trace["prompt_token_ids"]], trace["completion_token_ids"])
    assert (gateway.traces()[-1]["prompt_token_ids"], gateway.traces()[-1]["completion_token_ids"]) == (
        PROMPT_IDS,
        ids(0),
    )
