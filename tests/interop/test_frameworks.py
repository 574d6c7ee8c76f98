"""Agents of Python's frameworks train as they are, though they force calls and ask for typed outputs."""

import itertools
import json
import shlex
from pathlib import Path

import pytest
from harness import CACHE, SMOLLM2, Run, run_agent, write_jsonl
from scripted_model import tool_call
from vllm_process import WITH_ADAPTERS, Vllm

pytestmark = pytest.mark.usefixtures("only_loopback")
PYTHON = CACHE / "frameworks/bin/python"
AGENTS = Path(__file__).with_name("agents")
QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OPENAI_AGENTS_DISABLE_TRACING": "1", "PYDANTIC_AI_NO_BANNER": "1"}
COMPLAINTS = {
    "billing": ["I was charged twice for my {}.", "The invoice for the {} is wrong.", "I want a refund for the {}."],
    "shipping": ["My {} has not arrived.", "Where is the parcel with my {}?", "The {} went to the wrong address."],
    "technical": ["My {} will not turn on.", "The {} shows an error code.", "The app cannot connect to my {}."],
}


def tickets(path, products):
    pairs = [(team, text) for team, texts in COMPLAINTS.items() for text in texts]
    return write_jsonl(path, [{"question": text.format(it), "answer": team} for it in products for team, text in pairs])


@pytest.fixture
def run(tmp_path):
    rows = tickets(tmp_path / "train.jsonl", ["phone", "printer", "camera", "router", "watch", "laptop"])
    return Run(tmp_path / "run", model=SMOLLM2, evaluator="exact", train_dataset=rows, lora_rank=8, lr=1e-3)


def command(agent):
    return shlex.join([str(PYTHON), str(AGENTS / f"with_{agent}.py"), "{instruction}"])


def orders(path, products):
    forms = [
        "Please send me {} {}.",
        "I would like {} {}, thanks.",
        "Could you ship {} {}?",
        "We need {} {} by Friday.",
    ]
    amounts = enumerate(["two", "three", "four", "five", "six", "seven", "eight", "nine"], start=2)
    cases = itertools.product(forms, amounts, products)
    return write_jsonl(
        path, [{"question": form.format(word, it), "answer": f"{n} {it}"} for form, (n, word), it in cases]
    )


def test_a_typed_pydantic_ai_agent_learns(run, tmp_path):
    run.flags |= {
        "agent": f"{AGENTS}/with_pydantic_ai.py:take_order",
        "evaluator": f"{AGENTS}/with_pydantic_ai.py:score",
        "train_dataset": orders(tmp_path / "orders.jsonl", ["lamps", "chairs", "pens", "cables", "mugs", "books"]),
        "val_dataset": orders(tmp_path / "val.jsonl", ["kettles", "towels"]),
    }
    flags = {"batch_size": 6, "group_size": 6, "max_steps": 16, "max_tokens": 64, "lr": 3e-4, "lora_rank": 16}
    settings = ["training.val_before_train=true", f"python.program={PYTHON}"]
    run.train(*settings, val_freq=0, env=QUIET, timeout=3600, **flags)
    before, after = run.series("val/reward_mean")
    print(f"\nheld out {before:.2f} to {after:.2f}, rewards {run.series('reward/mean')}")
    print(f"largest gap {max(run.series('logprob_gap/max_abs')):.1e}")
    assert after - before >= 0.3 and max(run.series("logprob_gap/max_abs")) < 1e-3
    assert {trace["metadata"]["steered_by"] for trace in run.traces().values()} == {"grammar"}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    flags = ["--max-model-len", "8192", "--logprobs-mode", "processed_logprobs"]
    with Vllm(tmp_path_factory.mktemp("vllm") / "log", SMOLLM2, *WITH_ADAPTERS, *flags) as server:
        yield server.wait()


@pytest.mark.parametrize("sampler", ["local", "worker"])
@pytest.mark.parametrize("agent", ["smolagents", "dspy", "sandbox_agent"])
def test_an_agent_finishes_with_trained_tokens(run, request, agent, sampler):
    flags = {"batch_size": 2, "group_size": 3, "max_steps": 1, "max_tokens": 64, "temperature": 0.7}
    if sampler == "worker":
        flags["inference"] = request.getfixturevalue("worker").url
    if agent == "sandbox_agent":
        # A call takes more than 20 tokens, so the model cannot make this agent run a command.
        questions = [{"question": f"What is the capital of {it}?", "answer": "Paris"} for it in ["France", "Italy"]]
        flags |= {"max_tokens": 20, "train_dataset": write_jsonl(run.output.with_name("short.jsonl"), questions)}
    run.train(agent=command(agent), env=QUIET, timeout=1800, **flags)
    (metrics,), traces = run.metrics, run.traces().values()
    endings = [episode["termination_reason"] for episode in run.episodes(1)]
    print(f"\n{agent}, {sampler}: {metrics['tokens/trained']} tokens trained in {len(traces)} calls, {endings}")
    assert metrics["tokens/trained"] == metrics["tokens/sampled"] > 0 and metrics["logprob_gap/mean_abs"] < 1e-3
    assert all(trace["status"] == "complete" for trace in traces) and "env_done" in endings
    ways = {trace["metadata"].get("steered_by") for trace in traces} - {None}
    assert ways == (set() if agent == "sandbox_agent" else {"grammar" if sampler == "local" else "prompt"})


def test_the_sandbox_agent_patches_a_file_and_reads_it_in_one_row(scripted):
    patch = "*** Begin Patch\n*** Add File: note.txt\n+forty-two\n*** End Patch"
    calls = [("apply_patch", {"input": patch}), ("exec_command", {"cmd": "tr a-z A-Z < note.txt"})]
    gateway, model = scripted([*(tool_call(name, json.dumps(arguments)) for name, arguments in calls), "Done"])
    assert run_agent([PYTHON, AGENTS / "with_sandbox_agent.py", "Go"], gateway, env=QUIET).strip() == "Done"
    assert "FORTY-TWO" in model.tokenizer.decode(gateway.traces()[-1]["prompt_token_ids"])
    model.assert_one_row(gateway.traces())
