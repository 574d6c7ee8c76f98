"""A run never hangs, never learns from an outage, and resumes exactly."""

import json
import shutil
import signal

import pytest
import reference
from harness import ROOT, Run, is_running, wait_until, write_jsonl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_a_crash_and_a_hang_are_left_out_and_an_outage_stops_the_run_with_stderr(run, script, tmp_path):
    agent = script(f"""
        number = int(given["id"][1:])
        if number == 1:
            import subprocess
            print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, file=open("{tmp_path}/pids", "a"), flush=True)
            time.sleep(600)
        sys.exit("the database is down") if number == 0 or number > 3 else chat("x")
    """)
    settings = ["data.shuffle=false", "workflow.timeout_s=2", "workflow.retry_limit=2", "algorithm.name=reinforce"]
    result = run.attempt(*settings, agent=agent, batch_size=4, group_size=1, max_steps=3)
    assert result.returncode == 1 and "the database is down" in result.stderr.splitlines()[-1]
    (metrics,) = run.metrics
    assert (metrics["episodes/failed"], metrics["episodes/retries"], metrics["rows/total"]) == (2, 2, 2)
    assert [episode["termination_reason"] for episode in run.episodes(1)[:2]] == ["error", "timeout"]
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 4 and not any(map(is_running, pids))
    assert run.checkpoint(1).exists()


def test_a_timeout_can_be_given_a_reward(run, script):
    agent = script("chat('x'); time.sleep(600)")
    run.train("workflow.timeout_s=1.5", "workflow.timeout_reward=-1", agent=agent, batch_size=1, group_size=2)
    assert (run.metrics[0]["reward/mean"], run.metrics[0]["episodes/failed"], run.metrics[0]["rows/total"]) == (
        -1,
        0,
        2,
    )


def test_an_agent_that_dies_of_a_full_context_is_scored_and_the_run_goes_on(run, script):
    run.train("data.max_prompt_length=64", agent=script("chat('x'); chat('x' * 70)"), batch_size=1)
    assert {episode["termination_reason"] for episode in run.episodes(1)} == {"max_prompt_length_exceeded"}
    assert (run.metrics[0]["episodes/failed"], run.metrics[0]["rows/total"]) == (0, 4)


def assert_same_run(resumed, straight, steps):
    assert resumed.series("step") == list(range(1, steps + 1))
    for name in ["lr", "reward/mean"]:
        assert resumed.series(name) == straight.series(name)
    for step in range(1, steps + 1):
        assert [it["task"]["id"] for it in resumed.episodes(step)] == [
            it["task"]["id"] for it in straight.episodes(step)
        ]
    assert (
        reference.relative_error(*(reference.saved_weights(it.checkpoint(steps)) for it in (resumed, straight))) < 1e-4
    )


@pytest.mark.parametrize(("moment", "rank"), [("after a save", 4), ("during a save", "null"), ("ctrl-c", 4)])
def test_a_run_that_is_killed_and_resumed_equals_one_that_was_not(run, tmp_path, moment, rank):
    settings = ["training.lr_schedule=cosine", "training.keep_checkpoints=2"]
    flags = {**run.flags, "max_steps": 12, "save_freq": 2, "lora_rank": rank, "lr": 1e-3, "batch_size": 3}
    straight, broken = (
        Run(tmp_path / "straight", *settings, **flags).train(),
        Run(tmp_path / "broken", *settings, **flags),
    )
    trainer, partial = broken.start(), broken.output / "checkpoints/.partial"
    wait_until(broken.checkpoint(2).exists)
    if moment == "during a save":
        # Stopped first, so that the save is known to be under way when the kill comes.
        while trainer.poll() is None and not (
            partial.exists() and not trainer.send_signal(signal.SIGSTOP) and partial.exists()
        ):
            trainer.send_signal(signal.SIGCONT)
    else:
        wait_until((broken.output / "episodes/step-3.jsonl").exists)
    trainer.send_signal(signal.SIGINT if moment == "ctrl-c" else signal.SIGKILL)
    assert trainer.wait() == (130 if moment == "ctrl-c" else -9)
    if moment == "ctrl-c":
        assert broken.checkpoint(broken.series("step")[-1]).exists()
    with (broken.output / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 99, "torn')

    Run(broken.output).train("--resume")
    assert_same_run(broken, straight, 12)
    assert sorted(path.name for path in partial.parent.iterdir()) == ["step-10", "step-12"]
    versions = broken.series("weight_version")
    assert versions == sorted(set(versions)) and versions[-1] > 12
    events = EventAccumulator(str(broken.output / "tensorboard/rllm/broken")).Reload().Scalars("reward/mean")
    assert [event.step for event in events] == broken.series("step")
    assert [event.value for event in events] == pytest.approx(broken.series("reward/mean"))


def test_a_resume_refuses_another_model_and_a_newer_format(run):
    run.train()
    assert "`model` settings" in run.attempt("--resume", "model.lora_alpha=8").stderr
    (run.output / "run.json").write_text('{"format_version": 99}')
    assert "newer rllm-train" in run.attempt("--resume").stderr


def test_a_version_1_run_resumes(run, tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/run-v1.tar.xz", tmp_path)
    old = Run(tmp_path / "run-v1", **{key: run.flags[key] for key in ["model", "evaluator", "train_dataset"]})
    first, traces = old.metrics[0], old.traces()
    old.train("--resume", max_steps=2)
    assert old.metrics[0] == first and old.series("step") == [1, 2]
    assert traces and traces.items() <= old.traces().items()
    assert reference.load_file(old.checkpoint(2) / "optimizer.safetensors")["step"].item() == 2


def test_epochs_cover_each_task_and_secrets_stay_out_of_the_saved_settings(run, tmp_path):
    tasks = write_jsonl(tmp_path / "five.jsonl", [{"id": 1, "question": str(n)} for n in range(5)])
    evaluator = "evaluator=sh -c 'echo 1' ${oc.env:JUDGE_KEY}"
    run.train(
        evaluator, train_dataset=tasks, max_steps=None, epochs=2, batch_size=4, env={"JUDGE_KEY": "hunter2hunter2"}
    )
    seen = [episode["task"]["instruction"] for step in (1, 2, 3) for episode in run.episodes(step)[::4]]
    assert sorted(seen) == sorted("01234" * 2) and run.series("episodes/total") == [16, 16, 8]
    saved = (run.output / "config.yaml").read_text()
    assert "hunter2" not in saved + json.dumps(run.metrics) and "${oc.env:JUDGE_KEY}" in saved


def test_a_rollout_that_was_cut_off_is_compared_with_those_that_named_their_trajectory(run, script, tmp_path):
    agent = script(f"""
        chat("x")
        try:
            os.mkdir("{tmp_path}/first")
            time.sleep(600)
        except FileExistsError:
            episode = {{"trajectories": [{{"name": "solver"}}], "termination_reason": "timeout"}}
            json.dump(episode, open(os.environ["RLLM_EPISODE_FILE"], "w"))
    """)
    settings = ["workflow.timeout_s=2", "workflow.timeout_reward=-1"]
    run.train(*settings, agent=agent, evaluator="echo 1", batch_size=1, group_size=2)
    found = [(it["name"], it["reward"], round(it["advantage"])) for e in run.episodes(1) for it in e["trajectories"]]
    assert sorted(found) == [("solver", -1, -1), ("solver", 1, 1)]


def test_solvers_keep_their_own_rewards_when_the_judges_prompt_does_not_fit(run):
    run.train("data.max_prompt_length=70", agent="solver-judge", evaluator="math", batch_size=1)
    assert all([it["name"] for it in episode["trajectories"]] == ["solver"] * 2 for episode in run.episodes(1))
