"""On-policy distillation, alone and added to a reward, against PyTorch's autograd."""

import json
import shutil

import pytest
import reference
import torch


@pytest.mark.parametrize("has_reward", [False, True])
def test_the_gradient_is_that_of_the_divergence_and_the_reward(run, tiny_model, tasks, has_reward):
    flags = {"teacher": tiny_model("qwen3"), "max_steps": 2, "save_freq": 1, "val_dataset": tasks}
    run.train("teacher.coef=0.5", "training.max_grad_norm=null", **flags, **({} if has_reward else {"evaluator": None}))

    model, teacher = reference.load(run.flags["model"], run.checkpoint(1)), reference.load(flags["teacher"])
    losses, log_ratios = [], []
    for group in reference.grpo_groups(run, 2):
        for (trace,), advantage in group:
            current = reference.logprobs(model, trace)
            log_ratios.append((current - reference.logprobs(teacher, trace)).detach())
            losses.append(-current * (advantage - 0.5 * log_ratios[-1]))
    torch.cat(losses).mean().backward()
    gradient = {name: it.grad for name, it in reference.trained_parameters(model).items()}
    error = reference.relative_error(reference.applied_gradient(run.checkpoint(1), run.checkpoint(2)), gradient)
    print(f"gradient off by {error:.0e}")
    assert error < 1e-4 and run.series("teacher_kl")[1] == pytest.approx(torch.cat(log_ratios).mean().item(), abs=1e-5)
    assert bool(run.series("reward/mean")) == bool(run.series("val/accuracy")) == has_reward
    assert "nothing to learn" not in run.result.stderr

    model, traces = reference.load(run.flags["model"], run.checkpoint(2)), run.traces()
    held_out = [
        traces[it["trajectories"][0]["steps"][0]["id"]]
        for it in map(json.loads, (run.output / "episodes/val-step-2.jsonl").read_text().split("\n")[:-1])
    ]
    divergence = torch.cat([reference.logprobs(model, it) - reference.logprobs(teacher, it) for it in held_out]).mean()
    assert run.series("val/teacher_kl") == [pytest.approx(divergence.item(), abs=1e-5)]


def test_check_and_the_remote_backend_take_a_teacher(run, remote, tiny_model):
    flags = {"teacher": tiny_model("qwen3"), "evaluator": None, "group_size": 1}
    assert "exceed the teacher's" in run.train("check", **flags).result.stdout
    assert remote.train(**flags).series("teacher_kl") == pytest.approx(
        run.train(**flags).series("teacher_kl"), abs=1e-3
    )


def test_another_tokenizer_is_refused(run, tiny_model, tmp_path):
    teacher = shutil.copytree(tiny_model("qwen3"), tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "another tokenizer than the model" in run.attempt(teacher=teacher).stderr and not run.output.exists()


def test_a_model_does_not_diverge_from_itself_under_a_grammar(run, tasks, script):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    agent = script(f'chat("x", response_format={ {"type": "json_schema", "json_schema": {"schema": schema}} })')
    run.train(teacher=run.flags["model"], agent=agent, val_dataset=tasks, evaluator=None, lr=0)
    assert run.series("teacher_kl") + run.series("val/teacher_kl") == pytest.approx([0, 0], abs=1e-5)


def test_greedy_validation_and_a_short_context_get_warnings(run, tiny_model, tasks, tmp_path):
    teacher = shutil.copytree(tiny_model("qwen3"), tmp_path / "teacher")
    config = json.loads((teacher / "config.json").read_text())
    (teacher / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 200}))
    run.train("sampling.val_temperature=0", teacher=teacher, val_dataset=tasks)
    assert "no `val/teacher_kl`" in run.result.stderr and run.series("val/teacher_kl") == []
    assert "the teacher takes only 200 tokens" in run.result.stderr
