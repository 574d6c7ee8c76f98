"""The whole loop makes a tiny model better."""

import shlex

from harness import PROGRAMS, Run, python
from reference import relative_error, saved_weights


def test_reward_rises_and_sampler_and_trainer_agree_at_every_step(run, tasks):
    run.train("training.val_before_train=true", val_dataset=tasks, max_steps=20, batch_size=4, group_size=8, val_freq=0)
    before, after = run.series("val/reward_mean")
    assert before < 0.35 and after > 0.7
    assert run.series("step") == list(range(21))
    assert max(run.series("logprob_gap/mean_abs")) < 1e-3
    assert f"The adapter is in {run.checkpoint(20)}" in run.result.stdout


def test_a_streaming_node_agent_and_a_python_evaluator_train_as_the_built_in_agent_does(run, tmp_path):
    agent = f"node {shlex.quote(str(PROGRAMS / 'streaming_agent.mjs'))}"
    outside = Run(tmp_path / "outside", **run.flags).train(agent=agent, evaluator=python("letters.py"), max_steps=3)
    inside = run.train(max_steps=3)
    assert outside.series("reward/mean") == inside.series("reward/mean")
    assert outside.series("optimizer/steps") == [1, 1, 1]
    assert relative_error(saved_weights(outside.checkpoint(3)), saved_weights(inside.checkpoint(3))) < 1e-3


def test_groups_with_equal_rewards_get_no_backward_pass_and_still_count(run):
    run.train(evaluator="echo 1", max_steps=2)
    for step in run.metrics:
        assert (step["tokens/backward"], step["optimizer/steps"]) == (0, 0)
        assert step["tokens/trained"] == step["tokens/sampled"] > 0
        assert step["logprob_gap/mean_abs"] < 1e-3
