"""The measurements that every model family must pass, whether its model is tiny or has the published widths."""

import json
import re
import shutil
import subprocess
from typing import NamedTuple

import httpx
import reference
import torch
from harness import TRAIN
from services import serve
from tiny_models import make_model

CLIENT = httpx.Client(trust_env=False, verify=False, timeout=600)


def sampled_in(run, step):
    return [trace for group in reference.grpo_groups(run, step) for calls, _ in group for trace in calls]


def backward_as_in_step(model, run, step):
    """Computes each call by itself, so nothing is shared."""
    tokens = run.metrics[step - 1]["tokens/trained"]
    for group in reference.grpo_groups(run, step):
        for calls, advantage in group:
            for trace in calls:
                loss = reference.ppo(reference.logprobs(model, trace), torch.tensor(trace["logprobs"]), advantage)
                (loss.sum() / tokens).backward()
    return {name: it.grad for name, it in reference.trained_parameters(model).items()}


def two_turn_agent(opening_tokens):
    """All its episodes share an opening, and a group shares its first prompt."""
    opening = " ".join(str(number**3) for number in range(opening_tokens))[:opening_tokens]

    def agent(task, config):
        messages = [{"role": "system", "content": opening}]
        for text in [task["instruction"], "Now say some more about it."]:
            messages.append({"role": "user", "content": text})
            reply = CLIENT.post(f"{config['base_url']}/chat/completions", json={"messages": messages})
            messages.append(reply.raise_for_status().json()["choices"][0]["message"])
        return {}

    return serve(agent)


class Errors(NamedTuple):
    """The first is the largest difference, and the others are relative."""

    logprobs: float
    gradient: float
    worst_tensor: float
    step: float

    def __str__(self):
        return ", ".join(f"{name} {error:.1e}" for name, error in self._asdict().items())


def errors_of_a_resumed_step(run, opening_tokens):
    """Takes the run's second step again in PyTorch. At the first, LoRA's B is zero and its A has no gradient."""
    name, lr, decay = run.flags["model"], 2e-4, 0.1
    settings = [f"training.weight_decay={decay}", "training.max_grad_norm=null"]
    with two_turn_agent(opening_tokens) as agent:
        run.flags |= {"lr": lr, "agent": agent, "group_size": 3}
        run.train(*settings).train(*settings, "--resume", max_steps=2, save_freq=1)
    assert max(run.series("logprob_gap/max_abs")) < 1e-3

    model = reference.load(name, run.checkpoint(1))
    gap = reference.largest_gap(model, sampled_in(run, 2))
    expected = backward_as_in_step(model, run, 2)
    ours = reference.applied_gradient(run.checkpoint(1), run.checkpoint(2))
    worst_tensor = max(reference.relative_error({key: ours[key]}, {key: expected[key]}) for key in expected)

    parameters = reference.trained_parameters(model)
    before = {key: it.detach().clone() for key, it in parameters.items()}
    after = reference.trained_parameters(reference.load(name, run.checkpoint(2)))
    reference.restored_optimizer(model, run.checkpoint(1), lr, decay).step()
    moves = ({key: weights[key] - before[key] for key in before} for weights in (after, parameters))
    return Errors(gap, reference.relative_error(ours, expected), worst_tensor, reference.relative_error(*moves))


def model_for_bench(architecture, folder):
    """Makes a tiny model with the tokenizer that `bench --shape tiny` writes its prompts for."""
    words = folder / "words"
    subprocess.run([TRAIN, "bench", "--shape", "tiny", "--write-model", words], check=True, capture_output=True)
    vocabulary = json.loads((words / "config.json").read_text())["vocab_size"]
    model = make_model(architecture, folder / "model", vocab_size=vocabulary, eos_token_id=vocabulary - 1)
    (model / "chat_template.jinja").unlink()
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(words / name, model)
    return model


def assert_eight_turns_compute_each_token_about_once(architecture, folder):
    load = "--batch-size 1 --group-size 4 --turns 8 --prompt-tokens 60 --max-tokens 4 --max-steps 2 local.device=cpu"
    command = [TRAIN, "bench", "--shape", "tiny", "--model", model_for_bench(architecture, folder), *load.split()]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    computed = int(re.search(r"(\d+) tokens computed", said)[1])
    # The first prompt is shared, each reply but the last gets its turn's end, and the very last token is not read.
    distinct = 60 + 4 * (8 * (60 + 4 + 1) - 2 - 60)
    print(f"\n{architecture}: {computed} tokens computed, of {distinct}")
    assert 0.98 * distinct < computed < 1.02 * distinct


def assert_reward_rises(run, model, tasks):
    # Short replies give each token more of the credit, and so take fewer steps.
    flags = {"model": model, "val_dataset": tasks, "val_freq": 0, "batch_size": 4, "group_size": 8, "max_tokens": 2}
    run.train("training.val_before_train=true", "sampling.val_samples=8", max_steps=60, **flags)
    before, after = run.series("val/reward_mean")
    print(f"\nreward {before:.2f} before and {after:.2f} after")
    assert after > before + 0.3
    assert max(run.series("logprob_gap/mean_abs")) < 1e-3
