"""Each template's own replies are read back, and the next turn goes on from their ids."""

import json
import re

import pytest
import trl.chat_template_utils as shipped
from gateway_process import events
from real_templates import TEMPLATES, TURN_ENDS, as_sampled, make_tokenizer, render, source

PROPERTIES = {
    "city": {"type": "string", "description": "<é> & 'x'"},
    "days": {"type": "integer", "description": "How many."},
    "exact": {"type": "boolean", "description": "Or not."},
    "near": {"type": "array", "items": {"type": "string"}, "description": "Towns."},
    "where": {"type": "object", "properties": {"lat": {"type": "number"}}, "description": "A point."},
    "zip": {"type": "string", "description": "Digits."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": PARAMETERS}}
    for name in ["get_weather", "search"]
]
ARGUMENTS = {"city": "St. John's\né🙂 <b>", "days": 3, "exact": False, "near": ["a", "b"], "where": {"lat": 1.5}}
ARGUMENTS["zip"] = "75001"
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather? é🙂"}]
MORE = {"role": "user", "content": "And then?"}
RESULT = {"role": "tool", "tool_call_id": "call00000", "content": 'mild "é"'}
# These show tools and leave calls out, so they write no call to read back. docs/replies.md lists them.
WITHOUT_CALLS = ["lfm2", "lfm2_v3"]
# Phi-4 has the word too, for tools that stand in a message.
NAMES = [path.stem for path in sorted(TEMPLATES.glob("*.jinja")) if re.search(r"\btools\b", path.read_text())]
NAMES = [name for name in NAMES if name.removesuffix("_training") not in WITHOUT_CALLS and not name.startswith("phi4")]


def calling(*calls):
    """A reply as a template takes it."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    calls = [{"id": f"call0000{n}", "type": "function", "function": it} for n, it in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def calls_of(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


def ask(gateway, session, messages, stream):
    response = gateway.chat(session, messages, tools=TOOLS, stream=stream).raise_for_status()
    if not stream:
        return response.json()["choices"][0]["message"]
    message = {"role": "assistant", "content": ""}
    for chunk in events(response)[:-1]:
        delta = chunk["choices"][0]["delta"]
        for key, empty in [("content", ""), ("reasoning_content", ""), ("tool_calls", [])]:
            if delta.get(key):
                message[key] = message.get(key, empty) + delta[key]
    return message


def with_thought(tokenizer, reply):
    """The reply with reasoning, if the template shows that right after its generation prompt."""
    thinking = {**reply, "reasoning_content": "Hm, hm.", "thinking": "Hm, hm."}
    text = render(tokenizer, [*OPENING, thinking], opens_turn=False, tools=TOOLS)
    return thinking if "Hm, hm." in text and text.startswith(render(tokenizer, OPENING, tools=TOOLS)) else reply


@pytest.mark.parametrize("name", NAMES)
def test_a_templates_own_replies_are_read_and_continued(scripted, name):
    tokenizer = make_tokenizer(source(name))
    assert "Looks it up." in render(tokenizer, OPENING, tools=TOOLS)
    gateway, model = scripted([], tokenizer)
    call = with_thought(tokenizer, calling(("get_weather", ARGUMENTS)))
    answer = with_thought(tokenizer, {"role": "assistant", "content": "It is mild."})
    sampled_call = as_sampled(tokenizer, OPENING, call, RESULT, tools=TOOLS)
    sampled_answer = as_sampled(tokenizer, OPENING, answer, MORE, tools=TOOLS)

    for session, stream in [("whole", False), ("streamed", True)]:
        model.script, model.sampled = [sampled_call, sampled_answer, sampled_answer], []
        first = ask(gateway, session, OPENING, stream)
        assert calls_of(first) == [("get_weather", ARGUMENTS)] and not first["content"]
        assert first.get("reasoning_content") == call.get("thinking")
        messages = [*OPENING, first, {**RESULT, "tool_call_id": first["tool_calls"][0]["id"]}]
        second = ask(gateway, session, messages, stream)
        assert (second["content"], second.get("reasoning_content")) == ("It is mild.", answer.get("thinking"))
        ask(gateway, session, [*messages, second, MORE], stream)
        model.assert_one_row(gateway.traces(session))

    # What follows each reply is what the template writes after the end of that turn.
    traces = gateway.traces("whole")
    assert traces[0]["prompt_token_ids"] == tokenizer.encode(render(tokenizer, OPENING, tools=TOOLS))
    conversations = [[*OPENING, call, RESULT], [*OPENING, call, RESULT, answer, MORE]]
    for earlier, later, conversation in zip(traces, traces[1:], conversations, strict=False):
        assert tokenizer.decode(earlier["completion_token_ids"][-1:]) in TURN_ENDS
        added = later["prompt_token_ids"][len(earlier["prompt_token_ids"] + earlier["completion_token_ids"]) :]
        ids = tokenizer.encode(render(tokenizer, conversation, tools=TOOLS))
        assert ids[-len(added) :] == added and tokenizer.decode([ids[-len(added) - 1]]) in [*TURN_ENDS, "<|end|>"]

    # A conversation that the gateway has not seen is rendered as transformers renders it.
    model.script = [sampled_answer]
    ask(gateway, "fresh", conversations[1], stream=False)
    expected = render(tokenizer, conversations[1], tools=TOOLS)
    assert tokenizer.decode(gateway.traces("fresh")[0]["prompt_token_ids"]) == expected

    if not name.startswith(("llama", "gptoss")):
        several = [("search", {"city": "a"}), ("get_weather", {}), ("search", {"city": "b", "days": 1})]
        model.script = [as_sampled(tokenizer, OPENING, with_thought(tokenizer, calling(*several)), RESULT, tools=TOOLS)]
        assert calls_of(ask(gateway, "several", OPENING, stream=False)) == several


DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>"


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("deepseekv3_v3", DEEPSEEK.format('function<｜tool▁sep｜>search\n```json\n{"city": "a"}\n```')),
        ("deepseekv3_v5", DEEPSEEK.format('search<｜tool▁sep｜>{"city": "a"}')),
        ("lfm2", "<|tool_call_start|>[search(city='a')]<|tool_call_end|><|im_end|>"),
    ],
)
def test_what_a_template_leaves_out_is_written_in_the_models_own_form(scripted, name, call):
    tokenizer = make_tokenizer(source(name), call)
    gateway, model = scripted([tokenizer.encode(call), "ok", "ok"], tokenizer)
    reply = ask(gateway, "s", OPENING, stream=False)
    assert calls_of(reply) == [("search", {"city": "a"})]
    for session in ["s", "fresh"]:
        ask(gateway, session, [*OPENING, reply, RESULT], stream=False)
        prompt = tokenizer.decode(gateway.traces(session)[-1]["prompt_token_ids"])
        assert "Looks it up." in prompt and call[:19] in prompt.split("Weather?")[1] and "<tool_call>" not in prompt
    model.sampled.pop()
    model.assert_one_row(gateway.traces())


def chatml(calls):
    """A template that shows tools, and writes each call `c` as given."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + calls + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@pytest.mark.parametrize(
    ("calls", "reply", "shown"),
    [
        # As with Kimi, a tool's name is only in the id.
        (
            "<|call|>{{ c.id }}<|args|>{{ c.function.arguments | tojson }}",
            '<|call|>functions.search:12<|args|>{"days": 1}',
            "functions.search:0",
        ),
        # As with the older Mistrals, a list holds the calls, each with an id of nine characters.
        (
            "{{ raise_exception('') if c.id | length != 9 }}{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
            "{{ dict(c.function, id=c.id) | tojson }}{{ ']' if loop.last }}",
            '[TOOL_CALLS] [{"arguments": {"days": 1}, "name": "search"}]',
            '"id": "',
        ),
    ],
)
def test_templates_that_want_ids_of_their_own(scripted, calls, reply, shown):
    tokenizer = make_tokenizer(chatml(calls))
    gateway, model = scripted([reply, "ok"], tokenizer)
    message = ask(gateway, "s", OPENING, stream=False)
    assert calls_of(message) == [("search", {"days": 1})]
    ask(gateway, "fresh", [*OPENING, message, {**RESULT, "tool_call_id": message["tool_calls"][0]["id"]}], False)
    prompt = tokenizer.decode(gateway.traces("fresh")[0]["prompt_token_ids"])
    assert shown in prompt and "call_" not in prompt


@pytest.mark.parametrize(
    ("name", "described"),
    [
        ("qwen3", "qwen3"),
        ("qwen3_6", "qwen3_5"),
        ("glm4moe", "glm4moe"),
        ("laguna", "laguna"),
        ("llama3_2", "llama3"),
        ("gptoss", "gptoss"),
        ("lfm2_2_5_v4", "lfm2_2_5"),
        ("gemma4_v5", "gemma4"),
    ],
)
def test_a_response_template_reads_what_the_chat_template_cannot_teach(scripted, name, described):
    teacher = make_tokenizer(source(name))
    call = with_thought(teacher, calling(("get_weather", ARGUMENTS)))
    text = teacher.decode(as_sampled(teacher, OPENING, call, RESULT, tools=TOOLS))
    end = min(TURN_ENDS, key=lambda end: (end not in text, text.find(end)))

    tokenizer = make_tokenizer(chatml(""), source(name))
    tokenizer.response_template = getattr(shipped, f"{described}_template")
    if name == "qwen3_6":
        text = "<think>" + text
    gateway, _ = scripted([tokenizer.encode(text.split(end)[0] + "</s>")], tokenizer)
    reply = ask(gateway, "s", OPENING, stream=True)
    assert calls_of(reply) == [("get_weather", ARGUMENTS)] and not reply["content"]
    assert reply.get("reasoning_content") == call.get("thinking")
    assert "response_template" not in gateway.log and not gateway.traces()[0]["metadata"]


def test_a_template_whose_calls_cannot_be_read_is_refused_at_the_start(scripted):
    calls = "{{ c.function.name }} with {{ c.function.arguments.values() | join(' and ') }}"
    with pytest.raises(AssertionError, match="form that cannot be read back.*response_template"):
        scripted([], make_tokenizer(chatml(calls)))


def test_text_before_a_call_is_content_though_it_is_announced_in_its_own_way(scripted):
    tokenizer = make_tokenizer(source("muse_spark"))
    reply = calling(("search", {"city": "a"})) | {"content": "Let me look."}
    gateway, _ = scripted([as_sampled(tokenizer, OPENING, reply, RESULT, tools=TOOLS)], tokenizer)
    assert ask(gateway, "s", OPENING, stream=True)["content"] == "Let me look."


def test_a_reply_that_spells_its_own_markup_is_text(scripted):
    tokenizer = make_tokenizer(source("gptoss"))
    spelled = tokenizer.encode("a <") + tokenizer.encode("|end|> b")
    gateway, _ = scripted([tokenizer.encode("<|channel|>final<|message|>") + spelled], tokenizer)
    assert ask(gateway, "s", OPENING, stream=True)["content"] == "a <|end|> b"
