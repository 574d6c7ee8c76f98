"""`--agent FILE.py:NAME`, on a Python that has nothing installed."""

import shlex
import sys

import pytest
from harness import PROGRAMS, is_running, write_jsonl

FUNCTIONS = PROGRAMS / "functions.py"
BARE_PYTHON = f"python.program={shlex.quote(sys.executable)} -S"


@pytest.fixture
def run(run):
    run.overrides = (BARE_PYTHON,)
    run.flags |= {"agent": f"{FUNCTIONS}:solve", "evaluator": f"{FUNCTIONS}:length"}
    return run


def test_functions_are_imported_once_and_their_workers_last(run, tmp_path):
    run.train(max_steps=3, env={"IMPORT_LOG": str(tmp_path / "imports"), "HF_TOKEN": "secret"})
    episodes = [episode for step in (1, 2, 3) for episode in run.episodes(step)]
    workers = {episode["metadata"]["worker"] for episode in episodes}
    assert (tmp_path / "imports").read_text().count("imported") == 2 and len(workers) <= 8 < len(episodes)
    assert not any(map(is_running, workers)) and run.series("signal/calls") == [1, 1, 1]
    for episode in episodes:
        assert episode["reward"] == len(episode["artifacts"]["answer"])
        assert episode["metadata"]["evaluator_output"] == f"measuring {episode['task']['metadata']['answer']}"
        assert episode["metadata"]["evaluator_reason"] == "long"


@pytest.mark.parametrize("forks", [True, False])
def test_a_module_may_have_async_functions_and_classes(run, forks):
    settings = [f"python.fork_agent={forks}", f"python.fork_evaluator={forks}"]
    run.train(
        *settings, agent="functions:solve_async", evaluator="functions:Constant", env={"PYTHONPATH": str(PROGRAMS)}
    )
    for episode in run.episodes(1):
        assert (episode["reward"], episode["is_correct"]) == (episode["task"]["metadata"]["answer"], False)
        assert episode["metadata"]["is_forked"] == forks


def test_a_function_that_misbehaves_costs_only_its_own_rollout(run, tmp_path):
    kinds = ["fine", "raises", "exits", "hangs", "prints", "retries", "scores itself"]
    rows = [{"id": kind, "question": "q", "answer": 0, "marker": str(tmp_path / kind)} for kind in kinds]
    flags = {"train_dataset": write_jsonl(tmp_path / "kinds.jsonl", rows), "batch_size": len(kinds), "group_size": 1}
    settings = [
        "workflow.timeout_s=4",
        "workflow.timeout_reward=-2",
        "workflow.error_reward=-1",
        "algorithm.name=reinforce",
    ]
    run.train(*settings, agent=f"{FUNCTIONS}:misbehave", evaluator="echo 1", **flags)
    episodes = {episode["task"]["id"]: episode for episode in run.episodes(1)}
    assert [episodes[kind]["reward"] for kind in kinds] == [1, -1, -1, -2, 1, 1, 1]
    assert run.metrics[0]["episodes/retried"] == 1 and (tmp_path / "hangs").exists()

    raised = episodes["raises"]["metadata"]["error"]
    assert 'raise KeyError("no such tool")' in raised and "_worker.py" not in raised
    assert (
        "exit status 3" in episodes["exits"]["metadata"]["error"]
        and "last words" in episodes["exits"]["metadata"]["error"]
    )
    shown = run.result.stderr
    assert "the rest is not shown" in shown and len(shown) < 200_000 and "\x1b" not in shown


def test_steps_are_paired_by_content_and_an_evaluator_sets_rewards_in_place(run):
    # With replies of one token, some are equal, and then the prompts must tell them apart.
    run.train(agent=f"{FUNCTIONS}:two_solvers", evaluator=f"{FUNCTIONS}:by_role", max_tokens=1, temperature=0.2)
    traces = run.traces()
    for episode in run.episodes(1):
        scored = [
            (it["name"], traces[it["steps"][0]["id"]]["messages"][0]["content"], it["reward"])
            for it in episode["trajectories"]
        ]
        assert scored == [("judge", "third", 3), ("solver", "second", 2), ("solver", "first", 1)]


@pytest.mark.parametrize(
    ("agent", "setting", "cause"),
    [
        (f"{FUNCTIONS}:missing", BARE_PYTHON, "has no attribute 'missing'"),
        (f"{FUNCTIONS}:one_argument", BARE_PYTHON, "the agent must take (task, config)"),
        ("no_such_module:solve", BARE_PYTHON, "No module named 'no_such_module'"),
        ("no_such_file.py:solve", BARE_PYTHON, "no_such_file.py"),
        (f"{FUNCTIONS}:solve", "python.program=no-such-python", "`python.program`"),
        (f"{FUNCTIONS}:solve", "python.program=false", "Python ended with exit status: 1"),
        ("<python solve>", BARE_PYTHON, "train(resume=True)"),
    ],
)
def test_a_function_that_cannot_be_used_stops_the_run_at_once(run, agent, setting, cause):
    result = run.attempt(setting, agent=agent)
    assert result.returncode == 1 and cause in result.stderr and not run.output.exists()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("rllm.trainer.test_freq=-1", "val_freq: 0"),
        ("rllm.rollout.n=3", "group_size: 3"),
        ("training.learning_rate=0.25", "lr: 0.25"),
        ("rllm.algorithm.adv_estimator=rloo", "name: rloo"),
        ("rllm.data.max_response_length=3", "max_response_length: 3"),
        ("rllm.disable_thinking=true", "enable_thinking: false"),
    ],
)
def test_rllms_keys_set_ours(run, theirs, ours):
    run.train(theirs, "data.val_batch_size=500", "rllm.trainer.logger=[console]", agent="chat", evaluator="exact")
    assert ours in (run.output / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("theirs", "truth"),
    [("rllm.async_training.enable=true", "algorithm.max_staleness"), ("rllm.trainer.logger=[ui]", "`wandb`")],
)
def test_rllms_other_keys_are_refused_with_the_truth(run, theirs, truth):
    assert truth in run.attempt(theirs).stderr
