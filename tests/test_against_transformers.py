"""Ids, logprobs, gradients and AdamW, through the real binary, against transformers and peft in f32."""

import pytest
import reference
import torch
from harness import SMOLLM2
from transformers import AutoTokenizer


@pytest.mark.parametrize(
    ("architecture", "rank", "temperature"),
    [("llama", 4, 1.0), ("qwen2", 4, 0.5), ("qwen3", 4, 1.0), ("qwen2", "null", 1.0), (SMOLLM2, 16, 1.0)],
)
def test_a_training_step_is_the_one_that_pytorch_takes(run, tiny_model, architecture, rank, temperature):
    name = architecture if architecture == SMOLLM2 else tiny_model(architecture)
    lr, decay = 2e-4, 0.1
    settings = {"model": name, "lora_rank": rank, "temperature": temperature, "lr": lr}
    run.train(f"training.weight_decay={decay}", "training.max_grad_norm=0.05", max_steps=2, save_freq=1, **settings)
    assert max(run.series("logprob_gap/max_abs")) < 1e-3

    # The second step, since at the first LoRA's B is zero and its A has no gradient.
    trajectories = [trajectory for group in reference.grpo_groups(run, 2) for trajectory in group]
    traces = [trace for (trace,), _ in trajectories]
    tokenizer = AutoTokenizer.from_pretrained(name)
    for trace in traces:
        expected = tokenizer.apply_chat_template(trace["messages"], add_generation_prompt=True)["input_ids"]
        assert trace["prompt_token_ids"] == expected
        assert trace["response_message"]["content"] == tokenizer.decode(trace["completion_token_ids"], True)

    model = reference.load(name, run.checkpoint(1))
    gap = reference.largest_gap(model, traces, temperature)
    tokens = sum(len(trace["logprobs"]) for trace in traces)
    for (trace,), advantage in trajectories:
        current = reference.logprobs(model, trace, temperature)
        (reference.ppo(current, torch.tensor(trace["logprobs"]), advantage).sum() / tokens).backward()
    parameters = reference.trained_parameters(model)
    norm = torch.nn.utils.clip_grad_norm_(parameters.values(), 0.05).item()
    ours = reference.applied_gradient(run.checkpoint(1), run.checkpoint(2))
    gradient_error = reference.relative_error(ours, {name: it.grad for name, it in parameters.items()})

    before, after = reference.saved_weights(run.checkpoint(1)), reference.saved_weights(run.checkpoint(2))
    reference.restored_optimizer(model, run.checkpoint(1), lr, decay).step()
    moves = ({name: weights[name] - before[name] for name in before} for weights in (after, parameters))
    step_error = reference.relative_error(*moves)

    print(f"logprobs {gap:.1e}, gradient {gradient_error:.1e}, AdamW step {step_error:.1e}")
    assert gap < 1e-3
    assert norm > 0.05 and run.metrics[1]["grad_norm"] == pytest.approx(norm, rel=1e-3)
    assert run.metrics[1]["tokens/trained"] == tokens
    assert gradient_error < 1e-3
    assert step_error < 1e-2
