"""Rendering and continuation against transformers, on the real templates in TRL's wheel."""

import json

import pytest
from gateway_process import HELLO
from real_templates import TEMPLATES
from scripted_model import extends, tool_call

NAMES = [path.stem for path in sorted(TEMPLATES.glob("*.jinja")) if not path.stem.endswith("_training")]
NAMES = [name for name in NAMES if name.startswith(("qwen", "llama", "smollm2"))]
PROPERTIES = {"a": {"type": "number", "description": "<é> & 'x'", "minimum": 1e-7}, "flag": {"type": "boolean"}}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " What is 1 + 2? é🙂\n"}]
MORE = [{"role": "user", "content": "And then?"}]


def python_text(model, messages, **options):
    return model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def last_prompt(gateway, model, session="s"):
    return model.tokenizer.decode(gateway.traces(session)[-1]["prompt_token_ids"])


def calling(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize("template", NAMES)
def test_rendering_and_continuation_match_python(scripted, template):
    gateway, model = scripted([], template)
    arguments, result = {"a": 1.5, "flag": False}, {"role": "tool", "tool_call_id": "c1", "content": 'three "é"'}
    has_tools = "Adds." in python_text(model, OPENING, tools=TOOLS)
    answered = [*OPENING, {"role": "assistant", "content": "3", "reasoning_content": "Hm."}, *MORE]
    cases = [(HELLO, HELLO, {}), (answered, answered, {}), (OPENING, OPENING, {"enable_thinking": False})]
    if has_tools:
        sent, given = ([*OPENING, calling(form), result] for form in (json.dumps(arguments), arguments))
        cases.append((sent, given, {"tools": TOOLS}))
    for session, (sent, given, options) in enumerate(cases):
        model.script = ["ok"]
        variables = {key: value for key, value in options.items() if key != "tools"}
        gateway.chat(session, sent, tools=options.get("tools"), chat_template_kwargs=variables).raise_for_status()
        expected = model.tokenizer.encode(python_text(model, given, **options), add_special_tokens=False)
        assert last_prompt(gateway, model, session) == model.tokenizer.decode(expected)
        assert gateway.traces(session)[0]["prompt_token_ids"] == expected

    # A tool call, its result, a reply, a user's turn.
    thinking = "Hm.\n</think>\n\n" if python_text(model, OPENING).rstrip().endswith("<think>") else ""
    call = tool_call(arguments='{"a":1.5}')
    if template.startswith("llama") and has_tools:
        call = '{"name": "add", "parameters": {"a":1.5}}'
    elif "<function=" in python_text(model, OPENING, tools=TOOLS):
        call = "<tool_call>\n<function=add>\n<parameter=a>\n1.5\n</parameter>\n</function>\n</tool_call>"
    model.script, model.sampled = [thinking + call, thinking + "A table", thinking + "Done"], []
    messages, end = list(OPENING), model.tokenizer.eos_token
    for turn, new in enumerate([[result], MORE, []]):
        reply = gateway.chat(messages=messages, tools=TOOLS).raise_for_status().json()["choices"][0]["message"]
        if turn and has_tools:
            previous = gateway.traces()[-2]
            row = model.tokenizer.decode(previous["prompt_token_ids"] + previous["completion_token_ids"])
            added = end + last_prompt(gateway, model).removeprefix(row)
            parsed = [calling({"a": 1.5}) if "tool_calls" in message else message for message in messages]
            assert python_text(model, parsed, tools=TOOLS).endswith(added)
            assert added.count("And then?" if turn == 2 else "three") == 1
        messages += [reply, *new]
    assert json.loads(messages[2]["tool_calls"][0]["function"]["arguments"]) == {"a": 1.5}
    model.assert_one_row(gateway.traces())


def test_a_template_without_tools_gets_our_format(scripted):
    gateway, model = scripted(["ok"], "smollm2")
    results = [{"role": "tool", "content": text} for text in "34"]
    gateway.chat(messages=[*HELLO, calling('{"a":1}'), *results], tools=[{"function": {"name": "add"}}])
    assert last_prompt(gateway, model) == (
        '<|im_start|>system\nYou can call these tools:\n{"name": "add"}\nTo call one, write:\n'
        '<tool_call>\n{"name": "NAME", "arguments": {...}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\nHello<|im_end|>\n"
        '<|im_start|>assistant\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\nResult: 3\nResult: 4<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_6"])
def test_no_system_or_developer_message_is_dropped(scripted, template):
    gateway, model = scripted(["ok"], template)
    roles = ["developer", "system", "user", "system"]
    gateway.chat(messages=[{"role": role, "content": f"<{n}>"} for n, role in enumerate(roles)]).raise_for_status()
    assert all(f"<{n}>" in last_prompt(gateway, model) for n in range(4))


def test_a_template_that_rewrites_earlier_turns_is_rendered_in_full_and_says_so(scripted):
    gateway, model = scripted(["A table", "ok"], "moving_system")
    messages = [*OPENING, gateway.chat(messages=OPENING).json()["choices"][0]["message"], *MORE]
    gateway.chat(messages=messages)
    first, second = gateway.traces()
    assert last_prompt(gateway, model) == python_text(model, messages)
    assert not extends(second, first) and "rewrites earlier turns" in second["metadata"]["branch"]["reason"]
