"""The checks of Qwen3-MoE and Qwen3.5 that are too slow for `make test`."""

import subprocess

import families
import hosted_adapters
import pytest
import reference
from harness import TRAIN
from test_remote_export import export, files_of, logits, trained  # noqa: F401
from tiny_models import make_model

# These are the published models' heads and numbers of experts.
QWEN3_MOE = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128}
QWEN3_5_MOE = {
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
}


@pytest.mark.parametrize(("architecture", "heads"), [("qwen3_moe", QWEN3_MOE), ("qwen3_5_moe", QWEN3_5_MOE)])
def test_a_step_on_long_rows_with_the_published_heads_is_the_one_that_pytorch_takes(run, tmp_path, architecture, heads):
    sizes = {"hidden_size": 256, "num_experts_per_tok": 8, "initializer_range": 0.03, "max_position_embeddings": 4096}
    run.flags |= {"model": make_model(architecture, tmp_path / "model", **heads, **sizes), "batch_size": 1}
    errors = families.errors_of_a_resumed_step(run, opening_tokens=2000)
    print(f"\n{architecture}: {errors}")
    assert errors.logprobs < 1e-3 and errors.worst_tensor < 1e-3 and errors.step < 1e-2


@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3_5"])
def test_an_episode_of_eight_turns_computes_each_token_about_once(tmp_path, architecture):
    families.assert_eight_turns_compute_each_token_about_once(architecture, tmp_path)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3_5"])
def test_reward_rises(run, tiny_model, tasks, architecture):
    families.assert_reward_rises(run, tiny_model(architecture), tasks)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "qwen3_5_moe"])
def test_a_hosted_adapter_is_merged_only_by_a_second_export(export, tmp_path, family):  # noqa: F811
    expected = hosted_adapters.make_model(family)
    expected.save_pretrained(tmp_path / "base")
    assert "run `rllm-train export` on it" in export(files_of(hosted_adapters.adapt(expected, head=True))).stderr
    subprocess.run([TRAIN, "export", "--model", tmp_path / "out", "--output", tmp_path / "merged"], check=True)
    assert (logits(reference.load_whole(tmp_path / "merged")) - logits(expected)).abs().max() < 1e-4
