"""`--backend remote` against SkyRL's own Tinker server, on its JAX engine and a CPU."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
import torch
from harness import TRAIN, Run, wait_until, write_jsonl
from peft import LoraConfig, get_peft_model
from reference import grpo_groups, load, logprobs, trained_parameters
from safetensors.torch import load_file
from tinker_servers import go_between
from transformers import AutoTokenizer

SKYRL = Path(os.environ.get("RLLM_CACHE", Path.home() / ".cache/rllm")) / "skyrl"
SETTINGS = ["remote.server=skyrl", "training.max_grad_norm=null"]
THREE_TURNS = """
messages = [{"role": "user", "content": "Say something."}]
for _ in range(3):
    reply = chat(messages)
    messages += [reply, {"role": "user", "content": "Go on."}]
print(reply["content"])
"""


@pytest.fixture(scope="module")
def skyrl(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("skyrl")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    engine = {"max_lora_adapters": 8, "max_lora_rank": 4, "train_micro_batch_size": 8, "sample_max_num_sequences": 32}
    command = ["uv", "run", "--no-project", "-m", "skyrl.tinker.api", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--base-model", tiny_model("qwen3"), "--backend", "jax", "--backend-config", json.dumps(engine)]
    command += ["--database-url", f"sqlite:///{folder}/tinker.db", "--checkpoints-base", folder / "checkpoints"]
    variables = {"PATH": f"{SKYRL}/python/bin:/usr/bin:/bin", "VIRTUAL_ENV": f"{SKYRL}/venv", "HOME": str(folder)}
    variables |= {"UV_OFFLINE": "1", "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, env=variables, cwd=folder, stdout=log, stderr=log, start_new_session=True)

    def is_up():
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/api/v1/healthz", trust_env=False, verify=False).is_success

    wait_until(is_up, seconds=180)
    yield f"http://127.0.0.1:{port}"
    os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture
def remote(run, skyrl, tiny_model):
    flags = {"backend": "remote", "base_url": skyrl, "model": tiny_model("qwen3"), "batch_size": 4, "group_size": 8}
    return Run(run.output, *SETTINGS, **run.flags | flags)


def export(checkpoint, folder):
    subprocess.run([TRAIN, "export", "--model", checkpoint, "--output", folder], check=True)
    return load(None, folder)


def with_newest_adapter(base, folder):
    """Loads what the server last exported."""
    newest = max(folder.parent.glob("skyrl*/checkpoints/*/sampler_weights/rllm-*.tar.gz"), key=os.path.getmtime)
    subprocess.run(["tar", "-xf", newest, "-C", folder], check=True)
    adapter = load_file(folder / "adapter_model.safetensors")
    model = get_peft_model(load(base), LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"))
    for name, parameter in trained_parameters(model).items():
        parameter.data = adapter[name].float()
    return model


def gradient_norm(model):
    return torch.cat([parameter.grad.flatten() for parameter in trained_parameters(model).values()]).norm().item()


def test_rewarded_tokens_gain_probability_and_a_resume_goes_on(remote, tiny_model, tmp_path):
    remote.train(max_steps=6, save_freq=1)
    rewards = remote.train("--resume", max_steps=12).series("reward/mean")
    assert len(rewards) == 12 and rewards[-1] > rewards[0] + 0.2 and rewards[6] > rewards[0] + 0.1
    assert max(remote.series("logprob_gap/mean_abs")) < 1e-3
    before, after = load(tiny_model("qwen3")), export(remote.checkpoint(1), tmp_path / "first")
    with torch.no_grad():
        scored = [(call, advantage) for group in grpo_groups(remote, 1) for (call,), advantage in group]
        gains = [advantage * (logprobs(after, call) - logprobs(before, call)).sum() for call, advantage in scored]
    assert sum(gain > 0 for gain in gains) > 0.75 * len(gains)


@pytest.mark.parametrize("has_turns", [False, True])
def test_the_engines_averaging_is_undone(remote, tiny_model, tmp_path, script, has_turns):
    """Its gradient's norm is that of the token mean, computed in PyTorch from the adapter that it had."""
    if has_turns:
        remote.flags |= {"agent": script(THREE_TURNS), "batch_size": 2, "max_tokens": 6}
    remote.train("algorithm.tis_mode=token" if has_turns else "algorithm.tis_mode=none", max_steps=2, save_freq=1)
    export(remote.checkpoint(1), tmp_path / "merged")
    model = with_newest_adapter(tiny_model("qwen3"), tmp_path)
    rollouts = [rollout for group in grpo_groups(remote, 2) for rollout in group]
    scored = [(logprobs(model, call), advantage) for calls, advantage in rollouts for call in calls]
    (sum(-advantage * it.sum() for it, advantage in scored) / sum(len(it) for it, _ in scored)).backward()
    assert remote.series("grad_norm")[1] == pytest.approx(gradient_norm(model), rel=0.01)


def test_sft_has_the_loss_and_the_gradient_of_pytorch(remote, tiny_model, tmp_path):
    rows = [{"prompt": f"Count to {n}", "completion": " ".join(map(str, range(n)))} for n in range(2, 6)]
    remote.fine_tune(train_dataset=write_jsonl(tmp_path / "rows.jsonl", rows), max_steps=2, save_freq=1)
    export(remote.checkpoint(1), tmp_path / "merged")
    model = with_newest_adapter(tiny_model("qwen3"), tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("qwen3"))
    scores = []
    for row in rows:
        question = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(row["completion"] + "<|im_end|>")
        scores.append(logprobs(model, {"prompt_token_ids": prompt, "completion_token_ids": reply}))
    loss = -torch.cat(scores).mean()
    loss.backward()
    assert remote.series("loss")[1] == pytest.approx(loss.item(), rel=1e-3)
    assert remote.series("grad_norm")[1] == pytest.approx(gradient_norm(model), rel=0.01)


def test_no_old_snapshot_is_sampled_while_rollouts_overlap_and_the_base_model_is_scored(remote, skyrl):
    seen = []

    def watch(request):
        if request.route in ["asample", "optim_step", "save_weights_for_sampler"]:
            is_for_kl = request.json().get("prompt_logprobs")
            seen.extend([] if is_for_kl else [request.json().get("sampling_session_id", request.route)])
        return request.forward()

    with go_between(skyrl, watch) as url:
        remote.train("algorithm.max_staleness=1", "algorithm.kl_beta=0.01", base_url=url, max_steps=4)
    assert abs(remote.series("kl")[0]) < 0.02 < remote.series("kl")[-1]
    sampled, current = set(), set()
    for event, following in zip(seen, seen[1:], strict=False):
        if event == "optim_step":
            assert following == "save_weights_for_sampler"
            sampled, current = sampled | current, set()
        elif event != "save_weights_for_sampler":
            assert event not in sampled
            current.add(event)
    assert len(sampled) >= 3


def test_episodes_of_several_turns_are_trained_with_staleness_across_a_resume(remote, script):
    remote.overrides += ("algorithm.max_staleness=1",)
    # SkyRL's adapters start larger than PEFT's, so stale batches need a lower rate.
    remote.flags |= {"agent": script(THREE_TURNS), "max_tokens": 6, "lr": 0.005}
    rewards = remote.train(max_steps=10).train("--resume", max_steps=24).series("reward/mean")
    print(f"\nrewards {rewards}\ngaps {remote.series('logprob_gap/mean_abs')}")
    assert len(rewards) == 24 and sum(rewards[-3:]) / 3 > rewards[0] + 0.15
    assert max(remote.series("staleness/mean")) > 0.5 and remote.series("logprob_gap/mean_abs")[0] < 1e-3
    assert {len(episode["trajectories"][0]["steps"]) for episode in remote.episodes(10)} == {3}
