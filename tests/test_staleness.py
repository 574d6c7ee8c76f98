"""Rollouts that overlap with updates."""

import httpx
import pytest
from harness import Run, read_jsonl, wait_until
from reference import relative_error, saved_weights
from services import serve


def test_it_learns_from_older_weights(run):
    run.train("algorithm.max_staleness=2", max_steps=24, batch_size=4, group_size=8)
    rewards, staleness = run.series("reward/mean"), run.series("staleness/mean")
    assert rewards[0] < 0.35 and rewards[-1] > 0.6
    assert 0.5 < max(staleness) <= 2 and set(run.series("episodes/total")) == {32}


def ask(task, config):
    body = {"messages": [{"role": "user", "content": task["instruction"]}]}
    httpx.post(f"{config['base_url']}/chat/completions", json=body, trust_env=False, verify=False).raise_for_status()
    return {}


def test_a_slow_group_holds_no_step_up_and_is_dropped_once_it_is_too_old(run):
    def agent(task, config):
        ask(task, config)
        if task["id"] == "t0":
            run.wait_for_step(3)
        return {}

    with serve(agent) as url:
        run.train("algorithm.max_staleness=1", "data.shuffle=false", agent=url, max_steps=None)
    assert sum(run.series("skipped/stale")) == 4
    trained = [episode["task"]["id"] for step in run.series("step") for episode in run.episodes(step)]
    assert sorted(trained) == sorted([f"t{n}" for n in range(1, 10)] * 4)
    (log,) = run.output.glob("episodes/skipped-*")
    assert {(line["task_id"], line["reason"]) for line in read_jsonl(log)} == {("t0", "stale")}


def test_a_resume_runs_again_the_tasks_that_were_under_way(run):
    def agent(task, config):
        if task["id"] == "t0":
            wait_until(lambda: resumed)
        return ask(task, config)

    resumed = False
    with serve(agent) as url:
        settings = {"agent": url, "max_steps": None, "save_freq": 1}
        trainer = run.start("algorithm.max_staleness=4", "data.shuffle=false", **settings)
        wait_until(run.checkpoint(2).exists)
        trainer.kill(), trainer.wait()
        resumed = True
        run.train("--resume", **settings)
    trained = [episode["task"]["id"] for step in run.series("step") for episode in run.episodes(step)]
    assert sorted(trained) == sorted([f"t{n}" for n in range(10)] * 4)


@pytest.mark.parametrize("loss", ["ppo", "importance_sampling"])
def test_the_correction_in_the_loss_is_truncated_importance_sampling(run, tmp_path, loss):
    """Both batches are sampled by the first weights, so the second update is one step behind."""

    def train(run, *overrides):
        asked = []

        def agent(task, config):
            asked.append(ask(task, config))
            wait_until(lambda: len(asked) == 16)
            if task["id"] in ["t2", "t3"]:
                run.wait_for_step(1)
            return {}

        with serve(agent) as url:
            shared = ["algorithm.max_staleness=1", "data.shuffle=false", f"algorithm.loss={loss}"]
            return run.train(*shared, *overrides, agent=url, max_steps=2)

    explicit = train(Run(tmp_path / "explicit", **run.flags), "algorithm.tis_mode=token")
    uncapped = train(Run(tmp_path / "uncapped", **run.flags), "algorithm.tis_cap=1e6")
    train(run)
    assert run.series("staleness/mean") == [0, 1] and run.series("clip_fraction")[1] > 0
    weights, expected, other = (saved_weights(it.checkpoint(2)) for it in [run, explicit, uncapped])
    assert relative_error(weights, expected) < 1e-3 < relative_error(other, expected)
