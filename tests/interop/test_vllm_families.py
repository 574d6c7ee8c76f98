"""A real vLLM samples from what the local backend trains, for tiny models of Qwen3-MoE and Qwen3.5."""

import subprocess
from pathlib import Path

import pytest
import reference
import torch
from families import sampled_in
from harness import TRAIN
from tiny_models import make_model
from vllm_process import PROGRAM, Vllm

# The largest mean gap that rounding explains.
IN_F32 = 1e-3
IN_BF16 = 0.06
# On a CPU, vLLM computes recurrent layers only in bf16. Their prefix cache would need chunked prefill.
RECURRENT_FLAGS = "--dtype bfloat16 --no-enable-prefix-caching --language-model-only"
EXPERT_FLAGS = (
    "--worker-extension-cls cpu_experts.Extension "
    "--lora-target-modules qkv_proj o_proj in_proj_qkvz in_proj_ba out_proj gate_up_proj down_proj"
)


def model_for_vllm(architecture, folder):
    """Its recurrent heads have the published size, which vLLM's kernels are made for."""
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if architecture.startswith("qwen3_5") else {}
    return make_model(architecture, folder, **heads)


def train_with_vllm(run, folder, architecture, server_flags, **flags):
    run.flags |= {"model": model_for_vllm(architecture, folder), "max_steps": 3, "save_freq": 1, **flags}
    settings = ["--inference=vllm", f"inference.program={PROGRAM}", f"inference.args={server_flags}"]
    run.train(*settings, group_size=8, max_tokens=24, timeout=900, env={"PYTHONPATH": str(Path(__file__).parent)})
    return sampled_in(run, 3)


@torch.no_grad()
def mean_gap(model, traces):
    gaps = [reference.logprobs(model, trace) - torch.tensor(trace["logprobs"]) for trace in traces]
    return torch.cat(gaps).abs().mean().item()


@torch.no_grad()
def gaps_without_each_module(base, checkpoint, traces):
    """vLLM skips a module whose name it does not know, so each one must be seen to matter."""
    names = [name for name in reference.saved_weights(checkpoint) if name.endswith(".lora_B.weight")]
    gaps = {}
    for module in sorted({name.split(".")[-3] for name in names}):
        model = reference.load(base, checkpoint)
        for name, parameter in model.named_parameters():
            if f".{module}.lora_B" in name:
                parameter.zero_()
        gaps[module] = mean_gap(model, traces)
    return gaps


@pytest.mark.parametrize(
    ("architecture", "server_flags", "modules", "tolerance"),
    [
        ("qwen3_moe", EXPERT_FLAGS, 7, IN_F32),
        ("qwen3_5", RECURRENT_FLAGS, 12, IN_BF16),
        ("qwen3_5_moe", f"{RECURRENT_FLAGS} {EXPERT_FLAGS}", 12, IN_BF16),
        ("qwen3_5_moe_text", f"{RECURRENT_FLAGS} {EXPERT_FLAGS}", 12, IN_BF16),
    ],
    ids=["qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"],
)
def test_vllm_applies_every_module_of_the_adapter(run, tmp_path, architecture, server_flags, modules, tolerance):
    traces = train_with_vllm(run, tmp_path / "model", architecture, server_flags, lr=0.01)
    base, checkpoint = run.flags["model"], run.checkpoint(2)
    gap = mean_gap(reference.load(base, checkpoint), traces)
    without = gaps_without_each_module(base, checkpoint, traces)
    print(f"\n{architecture}: mean gap to peft {gap:.1e}, to the trainer {run.series('logprob_gap/mean_abs')}")
    print(f"without the adapter {mean_gap(reference.load(base), traces):.1e}, without one module {without}")
    assert gap < tolerance and max(run.series("logprob_gap/mean_abs")) < tolerance
    assert len(without) == modules and min(without.values()) > gap


def test_vllm_reloads_all_weights_of_qwen3_5(run, tmp_path):
    traces = train_with_vllm(run, tmp_path / "model", "qwen3_5", RECURRENT_FLAGS, lora_rank="null", lr=0.003)
    gap, stale = (mean_gap(reference.load(run.flags["model"], run.checkpoint(step)), traces) for step in (2, 1))
    print(f"\nmean gap to transformers {gap:.1e}, and to the step before {stale:.1e}")
    assert gap < IN_BF16 and stale > 3 * IN_BF16


@pytest.mark.parametrize(
    ("architecture", "server_flags", "tolerance"),
    [("qwen3_moe", "", IN_F32), ("qwen3_5_moe", RECURRENT_FLAGS, IN_BF16)],
    ids=["qwen3_moe", "qwen3_5_moe"],
)
def test_vllm_serves_an_export_with_trained_experts(run, tmp_path, architecture, server_flags, tolerance):
    """On a CPU, vLLM garbles the experts that it reloads, so it must start with them."""
    base, exported = model_for_vllm(architecture, tmp_path / "model"), tmp_path / "exported"
    run.train(model=base, lora_rank="null")
    subprocess.run([TRAIN, "export", "--model", run.output, "--output", exported], check=True)

    prompt = list(range(20))
    request = {"prompt": prompt, "max_tokens": 200, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    with Vllm(tmp_path / "vllm.log", exported, *server_flags.split()) as server:
        (reply,) = server.wait().http.post("/v1/completions", json=request).raise_for_status().json()["choices"]
    logprobs = reply["logprobs"]["token_logprobs"]
    traces = [{"prompt_token_ids": prompt, "completion_token_ids": reply["token_ids"], "logprobs": logprobs}]
    gap, untrained = (mean_gap(reference.load(model), traces) for model in (exported, base))
    print(f"\n{architecture}: mean gap to transformers {gap:.1e}, and to the base model {untrained:.1e}")
    assert gap < tolerance and untrained > 3 * tolerance
