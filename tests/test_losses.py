"""Every loss, aggregation and correction, through the real binary, against PyTorch's autograd."""

import copy

import pytest
import reference
import torch
from inference_mock import InferenceMock
from programs.letters import letters
from services import serve

LOW, HIGH = 0.9, 1.05
TIS_CAP = 1.2
LOSSES = {
    "importance_sampling": lambda current, old, advantage: -(current - old).exp() * advantage,
    "ppo": lambda current, old, advantage: reference.ppo(current, old, advantage, LOW, HIGH),
    "cispo": lambda current, old, advantage: -(current - old).exp().clamp(LOW, HIGH).detach() * current * advantage,
    "gspo": lambda current, old, advantage: reference.ppo((current - old).mean(), 0, advantage, LOW, HIGH).expand_as(
        old
    ),
}
AGGREGATIONS = {
    "token-mean": lambda losses: torch.cat(losses).mean(),
    "seq-mean-token-sum": lambda losses: torch.stack([it.sum() for it in losses]).mean(),
    "seq-mean-token-mean": lambda losses: torch.stack([it.mean() for it in losses]).mean(),
}
# Some rollouts split into three rows, and the others stay one.
AGENT = """
    reply = chat(given["instruction"])
    if sum(reply["content"].encode()) % 2:
        chat("A second row", max_tokens=3)
        chat("A third row", max_tokens=5)
"""


class InexactServer(InferenceMock):
    """Reports logprobs that are up to 0.3 off, either way, so that importance weights fall on both sides of the cap."""

    def chunks(self, request, name, model):
        # The trainer's probes name no stop tokens. They stay exact, or it might refuse the server.
        is_rollout = bool(request["stop_token_ids"])
        for chunk in super().chunks(request, name, model):
            (choice,) = chunk["choices"]
            if is_rollout:
                choice["logprobs"]["token_logprobs"][0] += 0.1 * (choice["token_ids"][0] % 7 - 3)
            yield chunk


@pytest.fixture
def sampler_flags(run, tis_mode):
    """The local sampler agrees with the trainer, and would leave importance sampling nothing to correct."""
    if tis_mode is None:
        yield []
        return
    with InexactServer(run.flags["model"]).running() as server:
        yield [f"--inference={server.url}", f"algorithm.tis_cap={TIS_CAP}"]


@pytest.mark.parametrize(
    ("loss", "aggregation", "kl_beta", "tis_mode"),
    [
        ("ppo", "token-mean", 0, None),
        ("importance_sampling", "seq-mean-token-sum", 0, "token"),
        ("cispo", "seq-mean-token-mean", 0, None),
        ("gspo", "seq-mean-token-mean", 0, None),
        ("ppo", "seq-mean-token-mean", 0.5, "sequence"),
    ],
)
def test_two_minibatches_move_the_weights_as_pytorch_does(
    run, script, sampler_flags, loss, aggregation, kl_beta, tis_mode
):
    settings = {"loss": loss, "loss_agg_mode": aggregation, "kl_beta": kl_beta, "tis_mode": tis_mode or "null"}
    settings |= {"eps_clip": 1 - LOW, "eps_clip_high": HIGH - 1, "minibatches": 2}
    overrides = [f"algorithm.{key}={value}" for key, value in settings.items()]
    run.train(*sampler_flags, *overrides, agent=script(AGENT), max_steps=2, save_freq=1)

    model, base = reference.load(run.flags["model"], run.checkpoint(1)), reference.load(run.flags["model"])
    sampler, optimizer = copy.deepcopy(model), reference.restored_optimizer(model, run.checkpoint(1), run.flags["lr"])
    groups, values, norms = list(reference.grpo_groups(run, 2)), [], []
    assert {len(traces) for group in groups for traces, _ in group} == {1, 3}
    is_capped = set()
    for group in groups:
        losses = []
        for traces, advantage in group:
            current, old, original = (
                torch.cat([reference.logprobs(it, t) for t in traces]) for it in (model, sampler, base)
            )
            old, original = old.detach(), original.detach()
            sampled, weights = old, 1.0
            if tis_mode:
                sampled = torch.tensor([logprob for trace in traces for logprob in trace["logprobs"]])
                weights = reference.importance_weights(old, sampled, tis_mode, TIS_CAP)
                is_capped.update((weights == TIS_CAP).tolist())
            losses.append(weights * LOSSES[loss](current, old, advantage - kl_beta * (sampled - original)))
        optimizer.zero_grad()
        values.append(AGGREGATIONS[aggregation](losses))
        values[-1].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
    if tis_mode:
        assert is_capped == {True, False}

    before, after = reference.saved_weights(run.checkpoint(1)), reference.saved_weights(run.checkpoint(2))
    moves = ({name: it[name] - before[name] for name in before} for it in (after, reference.trained_parameters(model)))
    metrics = run.metrics[1]
    assert reference.relative_error(*moves) < 2e-3
    assert metrics["loss"] == pytest.approx(sum(values).item() / 2, rel=1e-3, abs=1e-5)
    assert metrics["grad_norm"] == pytest.approx(sum(norms) / 2, rel=1e-3)
    assert (metrics["clip_fraction"] > 0) == (loss != "importance_sampling")


def test_groups_with_equal_rewards_count_in_the_mean(run):
    with serve(lambda task, episode: task["id"] == "t2" or letters(task, episode)) as evaluator:
        run.train("data.shuffle=false", "training.max_grad_norm=null", evaluator=evaluator, max_steps=2, save_freq=1)
    model = reference.load(run.flags["model"], run.checkpoint(1))
    scored = [pair for group in reference.grpo_groups(run, 2) for pair in group]
    torch.cat([-advantage * reference.logprobs(model, trace) for (trace,), advantage in scored]).mean().backward()
    expected = {name: parameter.grad for name, parameter in reference.trained_parameters(model).items()}
    assert reference.relative_error(reference.applied_gradient(run.checkpoint(1), run.checkpoint(2)), expected) < 1e-3
    assert run.metrics[1]["tokens/backward"] < run.metrics[1]["tokens/trained"]


@pytest.mark.parametrize(
    ("schedule", "factors"), [("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])]
)
def test_the_rate_warms_up_and_falls(run, schedule, factors):
    run.train(f"training.lr_schedule={schedule}", "training.warmup_steps=2", max_steps=5)
    assert run.series("lr") == pytest.approx([0.01 * factor for factor in factors])


def test_uniform_groups_are_replaced_and_episodes_can_be_dropped_by_how_they_ended(run):
    with serve(lambda task, episode: task["id"] in ("t0", "t2") or letters(task, episode)) as evaluator:
        settings = ["data.shuffle=false", "algorithm.filter_uniform_groups=true"]
        run.train(*settings, "algorithm.drop_terminations=[max_response_length_exceeded]", evaluator=evaluator)
    (metrics,), episodes = run.metrics, run.episodes(1)
    assert [episode["task"]["id"] for episode in episodes[::4]] == ["t1", "t3", "t0", "t2"]
    assert metrics["episodes/filtered"] == 8
    cut = [episode for episode in episodes if episode["termination_reason"] == "max_response_length_exceeded"]
    assert cut and all(episode["trajectories"][0]["advantage"] is None for episode in cut)


def test_long_replies_lose_reward_and_entropy_is_the_mean_surprise(run, script):
    agent = script('chat("x", max_tokens=1)\nchat("y", max_tokens=int(os.environ["RLLM_SESSION_UID"][0], 16) // 2 + 1)')
    run.train(
        "algorithm.length_penalty_start=4", "algorithm.length_penalty=2", agent=agent, evaluator="echo 1", group_size=8
    )
    traces, penalties, groups = run.traces(), [], {}
    for episode in run.episodes(1):
        (trajectory,) = episode["trajectories"]
        longest = max(len(traces[step["id"]]["logprobs"]) for step in trajectory["steps"])
        penalties.append({5: 0.5, 6: 1, 7: 1.5, 8: 2}.get(longest, 0))
        assert (episode["reward"], trajectory["reward"]) == (1, 1)
        assert trajectory["signals"]["length_penalty"] == penalties[-1]
        groups.setdefault(episode["task"]["id"], []).append([1 - penalties[-1], trajectory["advantage"]])
    for group in groups.values():
        rewards, advantages = torch.tensor(group).T
        assert torch.allclose(advantages, (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6), atol=1e-5)
    assert run.series("length_penalty/mean") == [pytest.approx(sum(penalties) / 16)] and run.series("grad_norm")[0] > 0
    logprobs = torch.tensor([logprob for trace in traces.values() for logprob in trace["logprobs"]])
    assert run.series("entropy") == [pytest.approx(-logprobs.mean().item())]
    run.train("check", "algorithm.length_penalty_start=4", agent=agent, evaluator="echo 1", output=None)
    assert "learns only from the length penalty" in run.result.stdout
