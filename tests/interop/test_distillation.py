"""A real vLLM server teaches as the same model does locally, and SmolLM2-360M teaches the 135M."""

import pytest
import reference
import torch
from harness import ROOT, SMOLLM2, Run, read_jsonl, write_jsonl
from vllm_process import Vllm

pytestmark = pytest.mark.usefixtures("only_loopback")
TEACHER = SMOLLM2.replace("135M", "360M")
STEPS = 48


def prompts(path, topics):
    forms = ["What is {}?", "Tell me a fact about {}.", "Why does {} matter?", "Describe {} in one sentence."]
    return write_jsonl(path, [{"question": form.format(topic)} for topic in topics.split() for form in forms])


def exact_divergence(student, teacher, run, step):
    """Sums over the whole vocabulary at each token that a validation sampled, which leaves little to chance."""
    traces = run.traces()
    divergences = []
    for episode in read_jsonl(run.output / f"episodes/val-step-{step}.jsonl"):
        trace = traces[episode["trajectories"][0]["steps"][0]["id"]]
        reply = trace["completion_token_ids"]
        ids = torch.tensor([trace["prompt_token_ids"] + reply[:-1]])
        with torch.no_grad():
            ours, theirs = (it(ids, logits_to_keep=len(reply)).logits[0].log_softmax(-1) for it in (student, teacher))
        divergences.append((ours.exp() * (ours - theirs)).sum(-1))
    return torch.cat(divergences).mean().item()


def test_the_divergence_on_held_out_prompts_falls(tmp_path):
    train = prompts(
        tmp_path / "train.jsonl", "rain iron sleep music chess salt wind bread money light glass trade tea law art snow"
    )
    val = prompts(tmp_path / "val.jsonl", "coffee paper fire gravity rice history")
    run = Run(tmp_path / "run", model=SMOLLM2, agent="chat", train_dataset=train, val_dataset=val, max_tokens=24)
    flags = {"batch_size": 32, "group_size": 1, "max_steps": STEPS, "lr": 5e-4, "lora_rank": 16, "val_freq": 0}
    settings = ["training.val_before_train=true", "training.lr_schedule=linear", "sampling.val_samples=4"]
    run.train(*settings, teacher=TEACHER, timeout=1800, **flags)
    teacher = reference.load(TEACHER)
    before = exact_divergence(reference.load(SMOLLM2), teacher, run, 0)
    after = exact_divergence(reference.load(SMOLLM2, run.checkpoint(STEPS)), teacher, run, STEPS)
    print(f"\nheld out: {before:.3f} to {after:.3f}, which the run estimates as {run.series('val/teacher_kl')}")
    assert after < 0.9 * before
    assert run.series("val/teacher_kl") == pytest.approx([before, after], abs=0.1)


def test_a_vllm_server_scores_as_the_local_teacher_does(tmp_path, tiny_model, script):
    flags = {
        "agent": "chat",
        "train_dataset": ROOT / "configs/data/addition-train.jsonl",
        "max_tokens": 8,
        "max_steps": 2,
    }
    flags |= {"model": SMOLLM2, "batch_size": 2, "group_size": 2, "lr": 1e-3, "temperature": 0.7}
    local = Run(tmp_path / "local", **flags).train(teacher=SMOLLM2)
    with Vllm(tmp_path / "log", SMOLLM2) as server:
        served = Run(tmp_path / "served", **flags).train(teacher=server.wait().url)
        refusal = Run(tmp_path / "other", **flags).attempt(teacher=server.url, model=tiny_model())
        typed_agent = script('chat("x", response_format={"type": "json_object"})')
        typed = Run(tmp_path / "typed", **flags).attempt(teacher=server.url, agent=typed_agent)
    print(f"\nlocal {local.series('teacher_kl')}, served {served.series('teacher_kl')}")
    assert served.series("teacher_kl") == pytest.approx(local.series("teacher_kl"), abs=1e-3)
    assert "another tokenizer" in refusal.stderr and "cannot score a reply under its schema" in typed.stderr
