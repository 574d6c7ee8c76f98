"""`rllm-train check` names what keeps a run from learning, and changes nothing."""

import re
import subprocess
import time

import pytest
from harness import ROOT, TRAIN
from services import serve
from tinker_servers import TinkerServer


def check(run, *overrides, **flags):
    """The exit status, and each topic's mark with what is said of it."""
    result = run.attempt("check", *overrides, **flags)
    found = re.findall(r"^(ok|warn|FAIL) +(\w+) +(.*(?:\n {17}.*)*)", result.stdout, re.M)
    assert found and not run.output.exists(), result.stderr
    assert all(("fix: " in text) == (mark != "ok") for mark, _, text in found)
    return result.returncode, {topic: f"{mark} {text}" for mark, topic, text in found}


def test_the_quickstart_passes():
    command = [TRAIN, "check", "--config", "configs/quickstart.yaml"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "FAIL" not in result.stdout, result.stdout + result.stderr
    assert re.search(r"^ok +gap .* by \S+e-[4-9]", result.stdout, re.M) and "a step samples" in result.stdout


@pytest.mark.parametrize("agent", ["echo 42", "sh -c 'echo cannot reach api.openai.com >&2; exit 1'"])
def test_an_agent_that_ignores_the_base_url(run, agent):
    status, said = check(run, agent=agent)
    assert status == 1 and said["agent"].startswith("FAIL in 16 of 16 rollouts") and "OPENAI_BASE_URL" in said["agent"]
    assert ("api.openai.com" in said["failures"]) == ("exit" in agent)


def test_an_agent_that_never_waits_for_its_reply(run):
    agent = """sh -c 'curl -sm 0.5 -d "$0" $OPENAI_BASE_URL/chat/completions; true' '{"messages": []}'"""
    with serve(lambda **_: time.sleep(2)) as url:
        status, said = check(run, agent=agent, base_url=url, group_size=2)
    assert status == 1 and said["agent"].startswith("FAIL the agent left every call")


def test_a_constant_reward(run):
    status, said = check(run, evaluator="echo 0.5")
    assert status == 1 and said["rewards"].startswith("FAIL the reward is constant: 0.5 in every rollout of 16 groups")


def test_a_reward_that_depends_only_on_the_task(run, script):
    status, said = check(
        run, "algorithm.kl_beta=0.01", evaluator=script('print(given["task"]["metadata"]["answer"])'), group_size=2
    )
    assert status == 1 and "every advantage is 0" in said["rewards"]


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ("pass", "ok all 32 later turns continue"),
        (
            'messages[0]["content"] = f"It is {turn} o clock"',
            "warn the prefix broke in 32 of 32 later turns, most often at message 0",
        ),
        ('messages[-2]["content"] = "(shortened)"', "warn the prefix broke in 32 of 32 later turns"),
    ],
)
def test_an_agent_that_rewrites_its_history(run, script, change, verdict):
    agent = script(f"""
        messages = [{{"role": "system", "content": "Be brief"}}, {{"role": "user", "content": "Hello"}}]
        for turn in range(3):
            messages += [chat(messages), {{"role": "user", "content": "Again"}}]
            {change}
    """)
    status, said = check(run, agent=agent)
    assert status == 0 and said["prefix"].startswith(verdict)


def test_a_worker_without_ids_at_a_url_or_behind_a_gateway(run, worker, start_gateway):
    with_ids = check(run, base_url=worker.url, model=None)[1]
    worker.kind = "openai"
    gateway = start_gateway("--worker", worker.url, "--worker-kind", "openai")
    for flags in [{"base_url": f"{gateway.url}/v1"}, {"gateway": gateway.url}]:
        before = gateway.get("/sessions")
        status, said = check(run, model=None, **flags)
        assert status == 1 and said["tokens"].startswith("FAIL 16 of 16") and "token ids" in said["tokens"]
    assert gateway.get("/sessions") == before and with_ids["tokens"].startswith("ok")


def test_a_limit_that_cuts_every_reply(run):
    status, said = check(run, evaluator="math", model=run.flags["model"], max_tokens=1, temperature=0.05)
    assert (
        status == 1
        and said["truncation"].startswith("FAIL every reply was cut off")
        and "--max-tokens" in said["truncation"]
    )


def test_on_a_server_it_computes_no_gradient_and_saves_nothing(run, tmp_path):
    server = TinkerServer(run.flags["model"], tmp_path / "served")
    status, said = check(run, backend="remote", base_url=server.url)
    assert status == 0 and said["gap"].startswith("ok") and "forward pass" in said["cost"]
    assert not list((tmp_path / "served").glob("*/weights"))


def test_a_prompt_that_does_not_fit(run):
    status, said = check(run, "data.max_prompt_length=4")
    assert status == 1 and said["context"].startswith("FAIL 16 of 16 rollouts ended on a prompt that did not fit")
    assert "OPENAI_BASE_URL" not in "".join(said.values())


def test_an_agent_that_crashes_after_every_reply(run, script):
    status, said = check(run, agent=script('chat("x"); sys.exit("KeyError: city")'), group_size=2)
    assert status == 1 and said["errors"].startswith("FAIL") and "KeyError: city" in said["errors"]
    assert "each ended in an agent error" in said["rewards"]


def test_a_cut_is_put_down_to_the_limit_that_made_it(run, script):
    said = check(run, agent=script('chat("x", max_tokens=2)'))[1]
    assert "cut off by the agent's own `max_tokens`" in said["truncation"]


def test_an_agent_that_times_out_before_its_first_call(run):
    said = check(run, "workflow.timeout_s=0.2", "workflow.timeout_reward=0", agent="sleep 600", group_size=2)[1]
    assert "the agent timed out" in said["agent"] and "workflow.timeout_s" in said["agent"]
