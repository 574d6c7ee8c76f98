"""The whole loop makes a tiny model better."""

import shlex

from harness import PROGRAMS, python


def test_reward_rises_and_sampler_and_trainer_agree_at_every_step(run, tasks):
    run.train("training.val_before_train=true", val_dataset=tasks, max_steps=20, batch_size=4, group_size=8, val_freq=0)
    before, after = run.series("val/reward_mean")
    assert before < 0.35 and after > 0.7
    assert run.series("step") == list(range(21))
    assert max(run.series("logprob_gap/mean_abs")) < 1e-3
    assert f"The adapter is in {run.checkpoint(20)}" in run.result.stdout


def test_a_node_agent_with_a_python_evaluator_learns_another_task(run):
    agent = f"node {shlex.quote(str(PROGRAMS / 'streaming_agent.mjs'))}"
    run.train(agent=agent, evaluator=python("ascii_evaluator.py"), max_steps=6, batch_size=1, group_size=8, lr=0.03)
    rewards = run.series("reward/mean")
    assert max(rewards[-2:]) > rewards[0] + 0.2
    assert run.series("episodes/failed") == [0] * 6


def test_groups_with_equal_rewards_get_no_backward_pass_and_still_count(run):
    run.train(evaluator="echo 1", max_steps=2)
    for step in run.metrics:
        assert (step["tokens/backward"], step["optimizer/steps"]) == (0, 0)
        assert step["tokens/trained"] == step["tokens/sampled"] > 0
        assert step["logprob_gap/mean_abs"] < 1e-3
