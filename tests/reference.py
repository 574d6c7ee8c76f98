"""A training step computed again with transformers, peft and PyTorch, one call at a time and with nothing shared."""

import json
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText


def load_whole(model, **options):
    """Loads a model with all its parts, and fails if its files have too many tensors or too few."""
    settings = Path(model) / "config.json"
    reads_images = settings.exists() and "vision_config" in json.loads(settings.read_text())
    kind = AutoModelForImageTextToText if reads_images else AutoModelForCausalLM
    loaded, report = kind.from_pretrained(model, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return loaded


def load(model, checkpoint=None, dtype=torch.float32):
    if checkpoint and not (checkpoint / "adapter_config.json").exists():
        return load_whole(checkpoint)
    base = load_whole(model, dtype=dtype)
    return PeftModel.from_pretrained(base, checkpoint, is_trainable=True) if checkpoint else base


def logprobs(model, trace, temperature=1.0):
    prompt, reply = trace["prompt_token_ids"], trace["completion_token_ids"]
    logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0].float()
    return (logits / temperature).log_softmax(-1)[range(len(reply)), reply]


def largest_gap(model, traces, temperature=1.0):
    with torch.no_grad():
        return max((logprobs(model, t, temperature) - torch.tensor(t["logprobs"])).abs().max().item() for t in traces)


def largest_gap_under_named_versions(run, temperature=1.0):
    """Scores every reply of a run that saved each step again, with the weights that its trace names."""
    checkpoints = {0: None} | {step["weight_version"]: run.checkpoint(step["step"]) for step in run.metrics}
    by_version = {}
    for trace in run.traces().values():
        assert "later_weight_versions" not in trace["metadata"]
        by_version.setdefault(trace["weight_version"], []).append(trace)
    assert len(by_version) > 1
    return max(
        largest_gap(load(run.flags["model"], checkpoints[version]), traces, temperature)
        for version, traces in by_version.items()
    )


def trained_parameters(model):
    """The parameters of the text part, under the names that the optimizer's file has for them."""
    trained = {name: it for name, it in model.named_parameters() if it.requires_grad and ".visual." not in name}
    return {name.replace(".default", "").replace(".language_model", ""): it for name, it in trained.items()}


def saved_weights(checkpoint):
    return load_file(next(checkpoint.glob("*model.safetensors")))


def restored_optimizer(model, checkpoint, lr, weight_decay=0.0):
    parameters = trained_parameters(model)
    optimizer = torch.optim.AdamW(parameters.values(), lr=lr, betas=(0.9, 0.95), eps=1e-8, weight_decay=weight_decay)
    state = load_file(checkpoint / "optimizer.safetensors")
    for name, parameter in parameters.items():
        moments = {moment: state[f"{name}.{moment}"].clone() for moment in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": state["step"][0].clone(), **moments}
    return optimizer


def applied_gradient(before, after):
    """The clipped gradient of the one optimizer step between two checkpoints, from Adam's first moment."""
    old, new = (load_file(checkpoint / "optimizer.safetensors") for checkpoint in (before, after))
    return {key.removesuffix(".exp_avg"): (new[key] - 0.9 * old[key]) / 0.1 for key in new if key.endswith(".exp_avg")}


def relative_error(ours, theirs):
    assert ours.keys() == theirs.keys()
    ours, theirs = (
        torch.cat([tensors[name].detach().flatten() for name in sorted(ours)]) for tensors in (ours, theirs)
    )
    return ((ours - theirs).norm() / theirs.norm()).item()


def grpo_groups(run, step):
    """For each task in order, each trajectory's traces with the advantage that its reward implies."""
    traces, by_task = run.traces(), {}
    for episode in run.episodes(step):
        by_task.setdefault(episode["task"]["id"], []).extend(episode["trajectories"])
    for trajectories in by_task.values():
        rewards = torch.tensor([trajectory["reward"] for trajectory in trajectories], dtype=torch.float64)
        advantages = ((rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6)).tolist()
        calls = [[traces[step["id"]] for step in trajectory["steps"]] for trajectory in trajectories]
        yield list(zip(calls, advantages, strict=True))


def ppo(current, old, advantage, low=0.8, high=1.2):
    ratio = (current - old).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)


def importance_weights(trainer, sampler, mode, cap):
    """Truncated importance sampling: a weight for each token of one trajectory, from the two sets of its logprobs."""
    log_ratios = trainer - sampler
    if mode == "sequence":
        log_ratios = log_ratios.sum().expand_as(log_ratios)
    return log_ratios.exp().clamp(max=cap)
