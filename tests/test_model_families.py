"""Qwen3-MoE, Qwen3.5 and YaRN, through the real binary, against transformers and peft in f32."""

import json
import shutil
import subprocess

import families
import pytest
import reference
import torch
from families import backward_as_in_step, sampled_in
from harness import TRAIN
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_models import YARN
from transformers import AutoModelForCausalLM

# PEFT only warns when it leaves an adapter's tensors out.
pytestmark = pytest.mark.filterwarnings("error:.*adapter keys")

FAMILIES = ["qwen3_moe", "qwen3_5", "qwen3_5_moe"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def copy_with(model, folder, **changes):
    """Copies a model, and changes the settings of its text part."""
    settings = json.loads((model / "config.json").read_text())
    settings.get("text_config", settings).update(changes)
    shutil.copytree(model, folder)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def export(model, folder):
    subprocess.run([TRAIN, "export", "--model", model, "--output", folder], check=True)
    return reference.load_whole(folder)


@pytest.mark.parametrize(
    ("architecture", "rank"),
    [("qwen3_yarn", 4), ("qwen3_5_moe_text", 4), *[(family, rank) for family in FAMILIES for rank in (4, "null")]],
)
def test_a_resumed_step_over_shared_prefixes_is_the_one_that_pytorch_takes(run, tiny_model, architecture, rank):
    run.flags |= {"model": tiny_model(architecture), "lora_rank": rank}
    errors = families.errors_of_a_resumed_step(run, opening_tokens=100)
    print(f"\n{architecture}, rank {rank}: {errors}")
    assert errors.logprobs < 1e-4 and errors.worst_tensor < 1e-4 and errors.step < 1e-2


@pytest.mark.parametrize(
    "rope",
    [
        YARN | {"attention_factor": 0.8, "beta_fast": 8, "beta_slow": 2, "truncate": False},
        YARN | {"factor": None, "mscale": 2.0, "mscale_all_dim": 0.5},
    ],
)
def test_each_setting_of_yarn_is_read(run, tiny_model, tmp_path, rope):
    model = copy_with(tiny_model("qwen3_yarn"), tmp_path / "model", rope_parameters=rope)
    traces = run.train(model=model).traces().values()
    assert reference.largest_gap(reference.load(model), traces) < 1e-3
    assert reference.largest_gap(reference.load(tiny_model("qwen3_yarn")), traces) > 0.02


def test_yarn_that_is_added_as_qwen_describes_it_lengthens_the_context(run, tiny_model, tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    settings = {"max_position_embeddings": 32, "rope_parameters": None, "rope_theta": 500.0, "rope_scaling": yarn}
    model = copy_with(tiny_model("qwen3"), tmp_path / "model", **settings)
    traces = run.train(model=model).traces().values()
    assert min(len(trace["prompt_token_ids"]) for trace in traces) > 32
    assert reference.largest_gap(reference.load(model), traces) < 1e-3


def test_stacked_experts_are_read_and_an_export_keeps_the_layout_and_the_other_parts(run, tiny_model, tmp_path):
    stops = list(range(0, 256, 4))
    # The published settings have these keys, and the published files are in bf16.
    published = {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}
    model = copy_with(tiny_model("qwen3_5_moe"), tmp_path / "model", eos_token_id=stops, **published)
    original = reference.load(model)
    tensors = {name: it.bfloat16() for name, it in original.state_dict().items()}
    tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = torch.ones(3, 4)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    (model / "generation_config.json").unlink()
    (model / "preprocessor_config.json").write_text("{}")

    run.train(model=model, max_steps=2, save_freq=1)
    traces = sampled_in(run, 2)
    assert any(trace["finish_reason"] == "stop" and trace["completion_token_ids"][-1] in stops for trace in traces)
    assert reference.largest_gap(reference.load(model), traces) > 0.02
    assert reference.largest_gap(reference.load(model, run.checkpoint(1)), traces) < 1e-3
    assert reference.largest_gap(export(run.checkpoint(1), tmp_path / "merged"), traces) < 1e-3

    exported = load_file(tmp_path / "merged/model.safetensors")
    assert exported.keys() == tensors.keys() and (tmp_path / "merged/preprocessor_config.json").exists()
    assert all(exported[name].equal(tensors[name]) for name in tensors if name.startswith(("mtp", "model.visual")))
    # PEFT would load none of the tensors over the text part alone, and so must refuse.
    with pytest.raises(ValueError, match="not found|No modules"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), run.checkpoint(1))


def make_adapter(base, folder, **settings):
    torch.manual_seed(1)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=8, **settings))
    with torch.no_grad():
        for parameter in reference.trained_parameters(model).values():
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("architecture", "load", "settings"),
    [
        # This takes in the routers and the experts.
        ("qwen3_moe", reference.load_whole, {"target_modules": "all-linear"}),
        (
            "qwen3_5_moe",
            reference.load_whole,
            {"target_modules": ["in_proj_qkv", "shared_expert_gate"], "target_parameters": EXPERTS},
        ),
        # It is made over the text part alone.
        ("qwen3_5", AutoModelForCausalLM.from_pretrained, {"target_modules": "all-linear"}),
    ],
    ids=FAMILIES,
)
def test_an_adapter_that_peft_saved_is_trained_on_and_exported(run, tiny_model, tmp_path, architecture, load, settings):
    base, adapter = tiny_model(architecture), tmp_path / "adapter"
    start = make_adapter(load(base), adapter, **settings)
    run.train("training.max_grad_norm=null", model=adapter, lora_rank=None, max_steps=2, save_freq=1)
    assert reference.largest_gap(start, sampled_in(run, 1)) < 1e-3

    expected = backward_as_in_step(start, run, 1)
    state = load_file(run.checkpoint(1) / "optimizer.safetensors")
    assert reference.relative_error({name: state[f"{name}.exp_avg"] / 0.1 for name in expected}, expected) < 1e-3

    traces = sampled_in(run, 2)
    assert reference.largest_gap(start, traces) > 0.005
    assert reference.largest_gap(reference.load(base, run.checkpoint(1)), traces) < 1e-3
    assert reference.largest_gap(export(run.checkpoint(1), tmp_path / "merged"), traces) < 1e-3


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ({"target_parameters": EXPERTS[:1]}, {}, "only one of"),
        ({"target_parameters": ["o_proj.weight"]}, {}, "`o_proj.weight`"),
        ({"modules_to_save": ["linear_attn"]}, {}, "A_log"),
        ({"target_parameters": EXPERTS}, {"inference": "http://127.0.0.1:1"}, "--inference cannot load"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused_by_name(run, tiny_model, tmp_path, settings, flags, cause):
    make_adapter(reference.load(tiny_model("qwen3_5_moe")), tmp_path / "adapter", target_modules=["q_proj"], **settings)
    result = run.attempt(model=tmp_path / "adapter", lora_rank=None, **flags)
    assert result.returncode == 1 and cause in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer_types": ["linear_attention", "full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"layer_types": ["linear_attention"] * 3}, "no `full_attention` layer"),
        ({"layer_types": ["full_attention"]}, "lack layer 1"),
        ({"num_experts_per_tok": 7}, "only 6 experts"),
        ({"num_experts": 7}, "experts.6.down_proj.weight is missing"),
        ({"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "3 dimensions"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "`longrope` is not supported"),
        ({"rope_parameters": YARN, "original_max_position_embeddings": 9}, "`original_max_position_embeddings`"),
        ({"attn_output_gate": False}, "`attn_output_gate` is false"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
    ],
)
def test_settings_that_cannot_be_run_are_refused_by_name(run, tiny_model, tmp_path, change, cause):
    result = run.attempt(model=copy_with(tiny_model("qwen3_5_moe"), tmp_path / "model", **change))
    assert result.returncode == 1 and cause in result.stderr, result.stderr


def test_yarn_outside_the_text_part_is_refused(run, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("qwen3_5"), tmp_path / "model")
    settings = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(settings | {"rope_scaling": YARN}))
    assert "`rope_scaling` has no effect outside `text_config`" in run.attempt(model=model).stderr


def test_an_episode_of_eight_turns_computes_each_token_about_once(tmp_path):
    families.assert_eight_turns_compute_each_token_about_once("qwen3_5_moe", tmp_path)


def test_reward_rises(run, tiny_model, tasks):
    families.assert_reward_rises(run, tiny_model("qwen3_5_moe"), tasks)


@pytest.mark.parametrize("rank", [4, "null"])
def test_bf16_is_as_close_to_f32_as_it_is_in_transformers(run, tiny_model, rank):
    name = tiny_model("qwen3_5_moe")
    traces = run.train("local.dtype=bf16", model=name, lora_rank=rank).traces().values()
    with torch.no_grad():
        exact, theirs = (
            torch.cat([reference.logprobs(model, trace) for trace in traces])
            for model in (reference.load(name), reference.load(name, dtype=torch.bfloat16))
        )
    ours = torch.tensor([logprob for trace in traces for logprob in trace["logprobs"]])
    # The median, since rounding now and then sends a token to another expert.
    assert (ours - exact).abs().median() < 2 * (theirs - exact).abs().median()
