"""A schema or a forced call holds: by a grammar where the sampler takes one, and else by the prompt."""

import json
import re

import jsonschema
import pytest
import torch
from gateway_process import HELLO
from openai import OpenAI
from real_templates import TURN_ENDS, as_sampled, make_tokenizer, render, source
from scripted_model import extends, tool_call
from services import serve
from transformers import AutoModelForCausalLM, Qwen2Config

PROPERTIES = {
    "colour": {"$ref": "#/$defs/colour"},
    "count": {"type": "integer", "minimum": 0, "maximum": 99},
    "note": {"type": "string", "maxLength": 3},
    "sizes": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 1},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["count"],
    "$defs": {"colour": {"enum": ["7", "red"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Picks.", "parameters": SCHEMA}}
    for name in ["select", "select_more"]
]
WANTED = {"type": "json_schema", "json_schema": {"name": "pick", "schema": SCHEMA}}
NAMED = {"type": "function", "function": {"name": "select"}}
MORE = {"role": "user", "content": "More"}


def say(gateway, messages=HELLO, **fields):
    return gateway.chat(messages=messages, **fields).raise_for_status().json()["choices"][0]["message"]


def random_model(tokenizer, folder):
    """It writes any byte, and is quick to end its thinking."""
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = Qwen2Config(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=8192, **shape)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[[id for token, id in tokenizer.get_added_vocab().items() if "DSML" not in token], 0] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen3_6", "glm4_7", "deepseekv4_1_flash", "gemma4_v5", "gptoss", "inkling", "muse_spark"]
    + ["lfm2_2_5_v4", "olmo3_instruct", "mistral_large_4", "llama3_2"],
)
def test_a_grammar_gives_calls_as_the_template_writes_them_and_they_are_trained(run, tmp_path, name):
    tokenizer = make_tokenizer(source(name))

    def agent(task, config):
        client = OpenAI(base_url=config["base_url"], api_key=config["api_key"], max_retries=0)
        for fields in [
            {"tool_choice": "required"},
            {"tool_choice": NAMED},
            {"response_format": WANTED, "tool_choice": "none"},
        ]:
            reply = client.chat.completions.create(model="m", messages=HELLO, tools=TOOLS, **fields)
        return {"answer": reply.choices[0].message.content}

    with serve(agent) as url:
        run.train(model=random_model(tokenizer, tmp_path / "model"), agent=url, max_tokens=2000, batch_size=1)
    (metrics,) = run.metrics
    assert metrics["tokens/trained"] == metrics["tokens/sampled"] and metrics["logprob_gap/max_abs"] < 1e-3

    compared = 0
    for trace in run.traces().values():
        message, choice = trace["response_message"], trace["raw_request"]["tool_choice"]
        assert trace["metadata"]["steered_by"] == "grammar" and trace["finish_reason"] != "length"
        if choice == "none":
            jsonschema.validate(json.loads(message["content"]), SCHEMA)
            continue
        assert not message["content"] and (choice == "required" or len(message["tool_calls"]) == 1)
        for call in message["tool_calls"]:
            call["function"]["arguments"] = arguments = json.loads(call["function"]["arguments"])
            jsonschema.validate(arguments, SCHEMA)
        # Random bytes are escaped in many ways, so only calls without them have one right text.
        if not any("note" in call["function"]["arguments"] for call in message["tool_calls"]):
            reply = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
            written = tokenizer.decode(
                as_sampled(tokenizer, HELLO, reply, {"role": "tool", "content": ""}, tools=TOOLS)
            )
            written = written[written.index("select") : min(written.find(end) for end in TURN_ENDS if end in written)]
            assert tokenizer.decode(trace["completion_token_ids"][:-1]).endswith(written)
            compared += 1
    assert compared


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


UNUSUAL = [
    {},
    {"type": "object", "required": ["a"], "additionalProperties": DIGIT},
    {"type": "object", "anyOf": [holding(a=DIGIT), holding(b=DIGIT)]},
    {"allOf": [holding(a=DIGIT) | {"additionalProperties": DIGIT}, holding(b=DIGIT)]},
    holding(a={"allOf": [DIGIT, {"minimum": 9}]}, b={"anyOf": [DIGIT, {"enum": ["auto"]}]}),
    holding(a={"$ref": "#/$defs/digit", "maximum": 0}) | {"$defs": {"digit": DIGIT}},
    holding(a=DIGIT, b={"type": "array", "items": {"$ref": "#/properties/a"}, "minItems": 1, "maxItems": 2}),
    holding(**{"first name": DIGIT, "inner": holding(c=DIGIT)}),
]


@pytest.mark.parametrize("name", ["qwen3_instruct_2507", "qwen3_coder", "olmo3_instruct"])
def test_a_forced_call_fits_an_unusual_schema(run, tmp_path, name):
    def agent(task, config):
        client = OpenAI(base_url=config["base_url"], api_key=config["api_key"], max_retries=0)
        for schema in UNUSUAL:
            tools = [{"type": "function", "function": {"name": "select", "parameters": schema}}]
            client.chat.completions.create(model="m", messages=HELLO, tools=tools, tool_choice=NAMED)
        return {}

    with serve(agent) as url:
        model = random_model(make_tokenizer(source(name)), tmp_path / "model")
        run.train(model=model, agent=url, max_tokens=200, batch_size=1, group_size=6)
    finished = set()
    for trace in run.traces().values():
        schema = trace["raw_request"]["tools"][0]["function"]["parameters"]
        # Where the schema lets it, a random model may go on making up keys, or write a number that no float holds.
        if trace["finish_reason"] != "length" and not re.search(
            r"[eE]\+?\d{3}", trace["response_message"]["content"] or ""
        ):
            (call,) = trace["response_message"]["tool_calls"]
            jsonschema.validate(json.loads(call["function"]["arguments"]), {**schema, "type": "object"})
            finished.add(UNUSUAL.index(schema))
    assert finished >= {1, 2, 4, 5, 6, 7} and len(run.traces()) == 6 * len(UNUSUAL)


@pytest.mark.parametrize(
    ("template", "choice", "lead", "rest"),
    [
        ("qwen3", "required", '<tool_call>\n{"name": "', 'select", "arguments": {"count": 1}}\n</tool_call>'),
        ("qwen3", NAMED, '<tool_call>\n{"name": "select", "arguments":', ' {"count": 1}}\n</tool_call>'),
        (
            "qwen3_6",
            NAMED,
            "\n</think>\n\n<tool_call>\n<function=select>\n",
            "<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_without_a_grammar_the_prompt_begins_a_forced_call(scripted, template, choice, lead, rest):
    gateway, model = scripted([rest, "</think>ok"], template)
    reply = say(gateway, tools=TOOLS, tool_choice=choice)
    (call,) = reply["tool_calls"]
    assert (reply["content"], call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        None,
        "select",
        {"count": 1},
    )
    say(gateway, [*HELLO, reply, {"role": "tool", "content": "3"}], tools=TOOLS)
    traces = gateway.traces()
    assert model.tokenizer.decode(traces[0]["prompt_token_ids"]) == render(model.tokenizer, HELLO, tools=TOOLS) + lead
    assert traces[0]["metadata"] == {"steered_by": "prompt"}
    model.assert_one_row(traces)


def test_required_may_give_several_calls_and_a_broken_one_stays_text(scripted):
    gateway, _ = scripted(['select", "arguments": {}}\n</tool_call>\n' + tool_call("select_more", "{}"), "sel"])
    assert len(say(gateway, tools=TOOLS, tool_choice="required")["tool_calls"]) == 2
    assert say(gateway, tools=TOOLS, tool_choice="required")["content"] == '<tool_call>\n{"name": "sel'


def test_without_a_grammar_each_turn_shows_its_own_schema(scripted):
    gateway, model = scripted(['{"count": 1}', "{}", "ok"])
    messages = [*HELLO, say(gateway, response_format=WANTED), MORE]
    messages += [say(gateway, messages, response_format={"type": "json_object"}), MORE]
    say(gateway, messages)
    first, second, third = traces = gateway.traces()
    note = "\n\nReply only with JSON that fits this schema:\n"
    prompt = model.tokenizer.decode(third["prompt_token_ids"])
    assert (
        f"Hello{note}{json.dumps(SCHEMA)}<|im_end|>" in prompt and f'More{note}{{"type": "object"}}<|im_end|>' in prompt
    )
    assert [trace["metadata"].get("steered_by") for trace in traces] == ["prompt", "prompt", None]
    assert first["messages"] == HELLO and extends(second, first) and extends(third, second)


def test_a_run_says_once_that_it_shows_tools_in_the_generic_format(run, script):
    run.train(agent=script('chat("x", tools=[{"function": {"name": "f"}}])'))
    assert run.result.stderr.count("generic format") == 1
    assert all(trace["metadata"]["generic_tool_format"] for trace in run.traces().values())
