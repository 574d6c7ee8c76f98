"""Flows and evaluators that were written for rLLM get the right rewards on the right tokens."""

import sys

import pytest
from harness import PROGRAMS, write_jsonl

HABITS = PROGRAMS / "stand_in/habits.py"


@pytest.fixture
def run(run, tmp_path):
    run.overrides = (f"python.program={sys.executable}",)
    rows = [{"numbers": [3, 5, 8], "answer": 5}]
    run.flags |= {"train_dataset": write_jsonl(tmp_path / "rows.jsonl", rows), "batch_size": 1, "max_tokens": 2}
    return run


def test_parallel_roles_keep_the_rewards_that_are_set_in_place(run):
    run.train(agent=f"{HABITS}:propose_and_pick", evaluator=f"{HABITS}:by_role")
    traces = run.traces()
    for episode in run.episodes(1):
        prompts = [traces[it["steps"][0]["id"]]["messages"][0]["content"] for it in episode["trajectories"]]
        assert prompts == ["pick 5", "8", "5", "3"]
        assert [it["reward"] for it in episode["trajectories"]] == [0.25, 0, 1, 0] and not episode["is_correct"]
        assert [it["advantage"] > 0 for it in episode["trajectories"]] == [False, False, True, False]
    assert run.series("signal/roles") == [2]


def test_a_game_of_several_turns_is_one_trajectory(run):
    run.train("algorithm.name=reinforce", agent=f"{HABITS}:play", evaluator=f"{HABITS}:outcome")
    traces = run.traces()
    for episode in run.episodes(1):
        (trajectory,) = episode["trajectories"]
        assert [len(traces[step["id"]]["messages"]) for step in trajectory["steps"]] == [1, 3, 5]
        assert trajectory["reward"] == 16 and episode["is_correct"]
    assert run.series("tokens/trained") == run.series("tokens/sampled")
