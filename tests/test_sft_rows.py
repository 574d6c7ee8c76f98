"""`sft` learns the same from a conversation in each form that datasets have, and says what it cannot show."""

import functools
import json

import pytest
from harness import Run, write_jsonl
from real_templates import make_tokenizer, save_model, source

SYSTEM = {"role": "system", "content": "Be brief"}
QUESTION = {"role": "user", "content": "Q\n\nMore"}
ANSWER = {"role": "assistant", "content": "42"}
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
CALL = {"name": "f", "arguments": {"x": 1}}
RESULT = {"role": "tool", "content": "7"}


def calling(*calls, content=""):
    return {
        "role": "assistant",
        "content": content,
        "tool_calls": [{"type": "function", "function": it} for it in calls],
    }


def share_gpt(**turns):
    return [{"from": speaker, "value": value} for speaker, value in turns.items()]


@pytest.fixture(scope="module")
def learn(tmp_path_factory):
    """Takes one step on the rows, with a model that has the named template."""

    @functools.cache
    def model(template):
        return save_model(make_tokenizer(source(template)), tmp_path_factory.mktemp(template))

    def step(template, *rows):
        folder = tmp_path_factory.mktemp("sft")
        return Run(folder / "run", model=model(template)).fine_tune(train_dataset=write_jsonl(folder / "r.jsonl", rows))

    return step


def assert_teach_the_same(learn, template, plain, others):
    expected = learn(template, plain).series("loss")
    for row in others:
        run = learn(template, row)
        assert run.series("loss") == expected and "are learned without" not in run.result.stderr, row


def test_forms_of_a_question_and_its_answer(learn):
    turns = [SYSTEM, QUESTION, ANSWER]
    others = [
        {"System": "Be brief", "conversations": share_gpt(human="Q\n\nMore", gpt="42")},
        {"conversations": [SYSTEM, {"from": "human", "content": "Q\n\nMore"}, {"role": "assistant", "value": 42}]},
        {"system": "Be brief", "prompt": "Q\n\nMore", "completion": 42},
        {"prompt": [SYSTEM, QUESTION], "completion": ANSWER},
        {"system": "Be brief", "instruction": "Q", "input": "More", "output": "42"},
        {"messages": json.dumps(turns), "tools": "", "system": "Not this one"},
        {"messages": [json.dumps(turn) for turn in turns]},
        {"conversations": [*turns, {"from": "human", "value": "?"}, {"from": "gpt", "value": "No", "weight": 0}]},
    ]
    assert_teach_the_same(learn, "qwen3", {"messages": turns}, others)


def test_forms_of_a_tool_call(learn):
    tools = [{"type": "function", "function": FUNCTION}]
    turns = share_gpt(human="Q\n\nMore", function_call=json.dumps(CALL), observation="7", gpt="42")
    others = [{"conversations": turns, "tools": json.dumps([FUNCTION])}]
    for calls in [json.dumps(calling(CALL)["tool_calls"]), CALL, [CALL | {"arguments": '{"x": 1}'}]]:
        call = {"role": "assistant", "content": None, "tool_calls": calls}
        others.append({"messages": [QUESTION, call, RESULT, ANSWER], "tools": tools})
    assert_teach_the_same(
        learn, "qwen2_5", {"messages": [QUESTION, calling(CALL), RESULT, ANSWER], "tools": tools}, others
    )


@pytest.mark.parametrize("template", ["deepseekv3", "gptoss", "qwen3"])
def test_forms_of_reasoning(learn, template):
    replies = [
        ANSWER | {"thinking": "Hmm"},
        *(ANSWER | {"content": f"{tag}Hmm\n</think>\n\n42"} for tag in ("<think>\n", "")),
    ]
    plain = {"messages": [QUESTION, ANSWER | {"reasoning_content": "Hmm"}]}
    assert_teach_the_same(learn, template, plain, [{"messages": [QUESTION, reply]} for reply in replies])
    assert learn(template, plain).series("loss") != learn(template, {"messages": [QUESTION, ANSWER]}).series("loss")


def test_what_is_left_out_or_not_shown_is_counted(learn):
    replies = [calling(CALL, CALL | {"name": "g"}), calling(CALL, content="Let me see"), ANSWER | {"content": ""}]
    rows = [{"messages": [QUESTION, reply], "tools": [FUNCTION]} for reply in replies]
    rows += [{"messages": [SYSTEM]}, {"prompt": "Q", "completion": ""}]
    notes = learn("llama3_1", *rows).result.stderr
    assert "1 conversations are left out, as they make several calls" in notes
    assert "2 conversations are left out, as they have no message of the assistant's" in notes
    assert "1 replies are learned without the text beside" in notes and "1 replies are empty" in notes
    assert "several calls" not in learn("qwen3", *rows).result.stderr


def test_rewards_are_read_as_a_spreadsheet_writes_them(tiny_model, tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text("prompt;completion;reward\nA;a;0,75\nB;b;0,25\nC;c;TRUE\nD;d;\n")
    run = Run(tmp_path / "run", model=tiny_model(), train_dataset=table, min_reward=0.5)
    assert run.fine_tune().series("rows/total") == [2]
    table.write_text("prompt,completion,reward\nA,a,high\n")
    assert "line 2: its `reward`, `high`, is no number" in run.attempt("sft", output=tmp_path / "other").stderr
