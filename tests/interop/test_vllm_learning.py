"""The bundled examples learn with a real vLLM that the trainer starts."""

import pytest
from harness import SMOLLM2, Run
from openai import OpenAI
from reference import largest_gap_under_named_versions
from services import serve
from vllm_process import PROGRAM

STARTS_VLLM = ["--inference=vllm", f"inference.program={PROGRAM}"]
HOUR = 3600


def describe(name, run):
    print(f"\n{name}: accuracy {run.series('val/accuracy')}, rewards {run.series('reward/mean')}")
    print(f"largest mean gap {max(run.series('logprob_gap/mean_abs')):.1e}, {sum(run.series('time/step_s')):.0f} s")


def test_math_tool_learns_as_it_does_on_our_own_engine(tmp_path):
    own = Run(tmp_path / "own", config="configs/math-tool.yaml").train(timeout=HOUR)
    served = Run(tmp_path / "vllm", config="configs/math-tool.yaml").train(*STARTS_VLLM, timeout=HOUR)
    describe("own engine", own)
    describe("vLLM", served)
    before, after = served.series("val/accuracy")
    assert before < 0.8 and after > 0.9
    assert after == pytest.approx(own.series("val/accuracy")[-1], abs=0.07)
    assert max(served.series("logprob_gap/mean_abs")) < 1e-3
    assert [path.name for path in (served.output / "inference").iterdir()] == ["vllm-0.log"]


def test_the_quickstart_learns_with_the_server_in_bf16(tmp_path):
    run = Run(tmp_path / "run", config="configs/quickstart.yaml")
    run.train(*STARTS_VLLM, "inference.args=--dtype bfloat16", timeout=HOUR)
    describe("vLLM in bf16", run)
    before, after = run.series("val/accuracy")
    assert before < 0.25 and after > 0.7
    assert 1e-3 < max(run.series("logprob_gap/mean_abs")) < 0.1


def test_all_weights_are_reloaded_after_each_step(run):
    run.flags |= {"model": SMOLLM2, "lora_rank": "null", "lr": 2e-5, "temperature": 0.8}
    run.train(*STARTS_VLLM, max_steps=3, save_freq=1, timeout=HOUR)
    gaps = run.series("logprob_gap/mean_abs")
    print(f"\nall weights: mean gaps {gaps}, publishing {run.series('time/publish_s')} s")
    assert run.series("optimizer/steps") == [1, 1, 1]
    assert max(gaps) < 1e-3
    assert largest_gap_under_named_versions(run, temperature=0.8) < 1e-3


def test_replies_under_a_grammar_are_masked_as_the_trainer_replays_them(run):
    free_text = {"type": "object", "properties": {"why": {"type": "string"}, "n": {"type": "number"}}}
    tools = [{"type": "function", "function": {"name": name, "parameters": free_text}} for name in ["say", "ask"]]
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {**free_text, "required": ["why", "n"]}}}

    def agent(task, config):
        client = OpenAI(base_url=config["base_url"], api_key=config["api_key"], max_retries=0)
        messages = [{"role": "user", "content": task["instruction"]}]
        client.chat.completions.create(model="m", messages=messages, tools=tools, tool_choice="required")
        reply = client.chat.completions.create(model="m", messages=messages, response_format=wanted)
        return {"answer": reply.choices[0].message.content}

    with serve(agent) as url:
        flags = {"model": SMOLLM2, "agent": url, "lr": 1e-4, "temperature": 0.8, "max_tokens": 48, "max_steps": 3}
        run.train(*STARTS_VLLM, timeout=HOUR, **flags)
    print(f"\nunder a grammar: largest gaps {run.series('logprob_gap/max_abs')}, {run.series('tokens/trained')} tokens")
    assert run.series("tokens/trained") == run.series("tokens/constrained") == run.series("tokens/sampled")
    assert max(run.series("logprob_gap/max_abs")) < 1e-3 and run.series("optimizer/steps") == [1, 1, 1]
