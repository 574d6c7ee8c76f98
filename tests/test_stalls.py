"""A run that cannot learn says so, and names the true cause."""

import pytest


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        (["data.max_prompt_length=4"], {}, "no prompt fitted"),
        ([], {"agent": "echo 42"}, "no agent called the model"),
        (["workflow.max_failed_fraction=1"], {"agent": "false"}, "every rollout failed"),
        (["algorithm.untrained_names=[agent]"], {}, "`algorithm.untrained_names` leaves out"),
        (["algorithm.drop_terminations=[env_done,max_response_length_exceeded]"], {}, "`algorithm.drop_terminations`"),
        ([], {"lr": 0}, "the learning rate is 0"),
        ([], {"script": 'chat("x", f"/agents/{os.getpid()}/v1")'}, "no group has 2 trajectories of one name"),
    ],
)
def test_a_fault_of_the_set_up_is_named_at_once_and_at_the_end(run, script, settings, flags, cause):
    flags = dict(flags)
    if "script" in flags:
        flags["agent"] = script(flags.pop("script"))
    run.train(*settings, **flags)
    (warning,) = [line for line in run.result.stderr.splitlines() if "nothing to learn from" in line]
    last_line = run.result.stdout.splitlines()[-1]
    assert cause in warning and cause in last_line and last_line.startswith("The weights did not change in 1 step.")


@pytest.mark.parametrize("settings", [[], ["algorithm.filter_uniform_groups=true"]])
def test_a_constant_reward_gets_a_warning_after_three_steps_and_again_after_six(run, settings):
    run.train(*settings, evaluator="echo 0.5", max_steps=7, batch_size=1, group_size=2)
    warnings = [line for line in run.result.stderr.splitlines() if "nothing to learn from" in line]
    assert len(warnings) == 2 and "last 3 steps" in warnings[0] and "last 6 steps" in warnings[1]
    assert "every rollout got the reward 0.5" in warnings[0]
    assert run.result.stdout.splitlines()[-1].startswith("The weights did not change in 7 steps.")


def test_a_constant_reward_is_put_down_to_what_befell_every_rollout(run, script):
    run.train("data.max_prompt_length=64", agent=script("chat('x'); chat('x' * 70)"), evaluator="echo 0")
    assert "each overflowed the context" in run.result.stdout.splitlines()[-1]
    assert "8 overflowed the context" in run.result.stdout.splitlines()[0]


def test_a_kl_penalty_alone_is_not_called_learning(run):
    run.train("algorithm.kl_beta=0.1", evaluator="echo 1")
    last_line = run.result.stdout.splitlines()[-1]
    has_moved = run.metrics[0]["optimizer/steps"] > 0
    assert ("only the KL penalty moved the weights" if has_moved else "The weights did not change") in last_line


def test_a_run_that_learns_says_nothing_of_the_kind(run):
    run.train(max_steps=3)
    assert "nothing to learn" not in run.result.stderr and "did not change" not in run.result.stdout
