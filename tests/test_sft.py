"""`rllm-train sft` learns just the assistant's tokens, rendered as the gateway renders them."""

import os
import signal

import pytest
import reference
import torch
from harness import Run, export, write_jsonl
from real_templates import as_sampled, make_tokenizer, save_model, source
from remote_runs import assert_same_weights
from services import serve
from test_reply_formats import ARGUMENTS, MORE, NAMES, OPENING, RESULT, TOOLS, ask, calling, with_thought
from transformers import AutoTokenizer

SOME_TEMPLATES = ["qwen3", "llama3_1", "glm4moe", "gptoss", "gemma4", "qwen3_5_think"]


def conversation(n):
    return [
        {"role": "user", "content": f"Say {n} <|im_end|>"},
        {"role": "assistant", "content": "An example", "weight": 0},
        {"role": "user", "content": "Now you"},
        {"role": "assistant", "content": "é" * n},
        {"role": "user", "content": "Again"},
        {"role": "assistant", "content": f"It is {n}"},
    ]


@pytest.fixture
def transcripts(run, tmp_path):
    rows = [{"messages": conversation(n), "reward": n} for n in range(1, 6)]
    run.flags["train_dataset"] = write_jsonl(tmp_path / "transcripts.jsonl", rows)
    return rows


def mean_loss(model, calls):
    return -torch.cat([reference.logprobs(model, call) for call in calls]).mean()


def calls_in(rows, tokenizer):
    """The prompt and the reply of each turn that is learned, by transformers alone."""
    for row in rows:
        for index in (3, 5):
            prompt = tokenizer.apply_chat_template(row["messages"][:index], add_generation_prompt=True, tokenize=False)
            # The user's text stays text.
            head, tail = prompt.split(" <|im_end|>", 1)
            ids = (
                tokenizer.encode(head)
                + tokenizer.encode(" <|im_end|>", split_special_tokens=True)
                + tokenizer.encode(tail)
            )
            yield {
                "prompt_token_ids": ids,
                "completion_token_ids": tokenizer.encode(row["messages"][index]["content"] + "<|im_end|>"),
            }


def test_loss_gradient_and_validation_match_transformers(run, transcripts):
    settings = ["data.shuffle=false", "training.max_grad_norm=null"]
    run.fine_tune(
        *settings, max_steps=None, save_freq=1, min_reward=2, batch_size=3, val_dataset=run.flags["train_dataset"]
    )
    tokenizer, model = (
        AutoTokenizer.from_pretrained(run.flags["model"]),
        reference.load(run.flags["model"], run.checkpoint(1)),
    )
    loss = mean_loss(model, calls_in(transcripts[4:], tokenizer))
    loss.backward()
    gradient = {name: it.grad for name, it in reference.trained_parameters(model).items()}
    error = reference.relative_error(reference.applied_gradient(run.checkpoint(1), run.checkpoint(2)), gradient)
    print(f"loss off by {abs(run.series('loss')[1] - loss.item()):.0e}, gradient by {error:.0e}")
    assert run.series("loss")[1:] == [pytest.approx(loss.item(), abs=1e-5)] and error < 1e-4
    held_out = mean_loss(reference.load(run.flags["model"], run.checkpoint(2)), calls_in(transcripts[1:], tokenizer))
    assert run.series("val/loss") == [pytest.approx(held_out.item(), abs=1e-5)]
    assert "1 conversations are left out" in run.result.stderr


@pytest.mark.parametrize("name", NAMES if "ALL_TEMPLATES" in os.environ else SOME_TEMPLATES)
def test_a_recorded_model_is_learned_in_the_ids_that_it_sampled(scripted, tmp_path, name):
    tokenizer = make_tokenizer(source(name))
    call = with_thought(tokenizer, calling(("get_weather", ARGUMENTS)))
    answer = with_thought(tokenizer, {"role": "assistant", "content": "It is mild."})
    sampled_answer = as_sampled(tokenizer, OPENING, answer, MORE, tools=TOOLS)
    gateway, worker = scripted([as_sampled(tokenizer, OPENING, call, RESULT, tools=TOOLS), sampled_answer], tokenizer)
    worker.spell = tokenizer.encode
    first = ask(gateway, "s", OPENING, stream=False)
    # Like many clients, this one does not send the reasoning back.
    first.pop("reasoning_content", None)
    ask(gateway, "s", [*OPENING, first, {**RESULT, "tool_call_id": first["tool_calls"][0]["id"]}], stream=False)

    folder = save_model(tokenizer, tmp_path / "model")
    model = reference.load(folder)
    run = Run(tmp_path / "run", model=folder, train_dataset=gateway.folder / "traces.db").fine_tune()
    traces = gateway.traces("s")
    assert run.series("tokens/trained") == [sum(len(trace["completion_token_ids"]) for trace in traces)]
    assert run.series("loss") == [pytest.approx(mean_loss(model, traces).item(), rel=1e-5)]


def test_a_stopped_run_goes_on_as_if_unbroken_and_rl_goes_on_from_it(run, transcripts, tasks):
    flags = dict.fromkeys(["agent", "evaluator", "group_size", "max_tokens"])
    straight = Run(run.output.with_name("straight"), **run.flags).fine_tune(max_steps=60)
    process = run.start("sft", max_steps=100_000, **flags)
    run.wait_for_step(2)
    process.send_signal(signal.SIGINT)
    assert "Stopped after step" in process.communicate(timeout=60)[0]
    last = max(run.series("step")[-1] + 1, 60)
    Run(run.output).train("--resume", max_steps=last)
    assert run.series("loss")[:60] == pytest.approx(straight.series("loss"), rel=1e-3) and len(run.metrics) == last
    Run(run.output.with_name("rl"), **run.flags).train(model=run.output, train_dataset=tasks)


def test_the_remote_backend_gives_the_same_weights(transcripts, run, remote):
    run.fine_tune()
    remote.fine_tune()
    assert_same_weights(remote, run)
    assert remote.series("loss") == pytest.approx(run.series("loss"), rel=1e-4)


def test_a_runs_best_rollouts_are_learned_without_its_validation(run, tasks, tmp_path, script):
    agent = script('chat([{"role": "user", "content": "x"}], stop=list("aeiou0123456789"))')
    run.train(agent=agent, max_tokens=200, val_dataset=tasks, evaluator="sh -c 'echo $(($$ % 2))'", group_size=6)
    traces = run.traces()
    best = [
        it
        for it in run.episodes(1)
        if it["reward"] and traces[it["trajectories"][0]["steps"][0]["id"]]["finish_reason"] == "stop"
    ]
    rows = export(run.output / "traces.db", "--format=chat", "--min-reward=1")
    assert sorted(row["session_uid"] for row in rows) == sorted(episode["id"] for episode in best) != []

    sources = [run.output, write_jsonl(tmp_path / "rows.jsonl", rows)]
    runs = [
        Run(tmp_path / f"sft{n}", **run.flags).fine_tune(train_dataset=it, min_reward=1, batch_size=99)
        for n, it in enumerate(sources)
    ]
    assert runs[0].series("loss") == runs[1].series("loss")


def test_the_export_has_a_row_for_each_branch_and_teaches_each_reply_once(scripted):
    gateway, _ = scripted(["<think>\nHm.\n</think>\n\nOne", "Two", "Three", "Cut off here", "Hi"])
    opening = conversation(1)[:3]
    gateway.chat("s", opening)
    for question in ["Left", "Right"]:
        gateway.chat("s", [*opening, {"role": "assistant", "content": "One"}, {"role": "user", "content": question}])
    gateway.chat("cut", opening, max_tokens=2)
    tool = {"name": "f", "input_schema": {"type": "object"}}
    request = {"model": "m", "max_tokens": 9, "tools": [tool], "messages": opening[:1]}
    gateway.http.post("/sessions/other/v1/messages", json=request).raise_for_status()
    gateway.http.post("/sessions/s/reward", json={"reward": 0.5}).raise_for_status()

    left, right, other = export(gateway.folder / "traces.db", "--format=chat")
    assert [message.get("weight") for message in left["messages"]] == [None, 0, None, None, None, None]
    assert [message.get("weight") for message in right["messages"]] == [None, 0, None, 0, None, None]
    assert left["messages"][3]["reasoning_content"] == "Hm." and (left["reward"], other["reward"]) == (0.5, None)
    assert other["tools"] == [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def test_trl_reads_the_export(scripted, tiny_model, tmp_path):
    import datasets
    from scripted_model import tool_call
    from trl import SFTConfig, SFTTrainer

    gateway, worker = scripted([tool_call("search", '{"city": "Oslo"}'), "Mild"], "qwen2_5")
    first = ask(gateway, "s", OPENING, stream=False)
    ask(gateway, "s", [*OPENING, first, RESULT], stream=False)
    path = write_jsonl(tmp_path / "rows.jsonl", export(gateway.folder / "traces.db", "--format=chat"))
    rows = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=str(tmp_path))
    settings = SFTConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[], max_length=None)
    trainer = SFTTrainer(reference.load(tiny_model()), settings, train_dataset=rows, processing_class=worker.tokenizer)
    last = gateway.traces("s")[-1]
    recorded = worker.tokenizer.decode(last["prompt_token_ids"] + last["completion_token_ids"])
    assert worker.tokenizer.decode(trainer.train_dataset[0]["input_ids"]).strip() == recorded


def test_the_export_keeps_thinking_settings_and_joins_a_prefill(scripted):
    gateway, _ = scripted(["Plain", " blue"])
    gateway.chat("plain", OPENING, reasoning_effort="none")
    gateway.chat("prefilled", [*OPENING, {"role": "assistant", "content": "It is"}])
    plain, prefilled = export(gateway.folder / "traces.db", "--format=chat")
    assert plain["chat_template_kwargs"] == {"enable_thinking": False}
    assert prefilled["messages"] == [*OPENING, {"role": "assistant", "content": "It is blue"}]


def test_a_recorded_picture_or_a_torn_log_costs_only_its_own_conversation(run, tmp_path):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    rows = [{"prompt": [{"role": "user", "content": content}]} for content in ("Hi", [picture], "Hello")]

    def hosted(messages, **_):
        reason = "content_filter" if messages[0]["content"] == "Hello" else "stop"
        return {"choices": [{"index": 0, "message": {"role": "assistant", "content": "42"}, "finish_reason": reason}]}

    flags = {"agent": "chat", "evaluator": "echo 1", "val_dataset": write_jsonl(tmp_path / "rows.jsonl", rows)}
    with serve(hosted) as url:
        recorded = Run(tmp_path / "hosted", model="hosted", base_url=f"{url}/v1", **flags).evaluate()
    log = recorded.output / "episodes/step-0.jsonl"
    log.write_text("\n" + log.read_text() + '{"id": "unfini')
    notes = run.fine_tune(train_dataset=f"{recorded.output},{recorded.output}").result.stderr
    assert "2 recorded conversations are left out" in notes and "takes text only" in notes
    assert "1 more have no whole chat reply" in notes and "2 conversations have" in notes


def test_a_resume_on_another_day_keeps_its_place(transcripts, run, tmp_path):
    """This template writes the date into each prompt, and these two zones never have the same one."""
    model = save_model(make_tokenizer(source("llama3_2")), tmp_path / "model")
    run.fine_tune(model=model, max_steps=None, env={"TZ": "AAA-13"})
    Run(run.output).train("--resume", env={"TZ": "AAA12"})
    assert run.series("step") == [1, 2, 3]


def test_a_run_that_diverges_fails(transcripts, run):
    flags = dict.fromkeys(["agent", "evaluator", "group_size", "max_tokens"]) | {"lora_rank": "null", "max_steps": 20}
    result = run.attempt("sft", "training.max_grad_norm=null", "training.weight_decay=1", lr=1000, **flags)
    assert result.returncode == 1 and "has diverged" in result.stderr


def test_an_agent_is_refused_by_a_resumed_sft(transcripts, run):
    run.fine_tune()
    assert "--agent would have no effect" in Run(run.output).attempt("--resume", agent="chat").stderr


@pytest.mark.parametrize(
    ("row", "flags", "cause"),
    [
        ({"question": "Q"}, {}, "line 1: a row needs `messages`"),
        ({"messages": conversation(1)[:3]}, {}, "no message of the assistant's"),
        ({"messages": [{"role": "robot", "content": ""}]}, {}, "message 0: its `role`"),
        ({"prompt": [{"role": "user", "content": "Q"}, {"content": "?"}], "completion": "A"}, {}, "needs a `role`"),
        ({"messages": [{"role": "assistant", "tool_calls": "f(1)"}]}, {}, "must be a list of objects"),
        ({"messages": conversation(3000)}, {}, "pass the model's context"),
        ({"messages": conversation(1)}, {"min_reward": 1}, "none to learn from"),
        ({"messages": conversation(1)}, {"agent": "chat"}, "--agent would have no effect"),
    ],
)
def test_what_cannot_be_learned_is_refused(tiny_model, tmp_path, row, flags, cause):
    run = Run(tmp_path / "run", model=tiny_model(), train_dataset=write_jsonl(tmp_path / "rows.jsonl", [row]), **flags)
    result = run.attempt("sft")
    assert result.returncode == 1 and cause in result.stderr and not run.output.exists()
