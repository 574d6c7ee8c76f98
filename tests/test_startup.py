"""A mistake gets one clear line before any long work, and Ctrl-C leaves nothing running."""

import json
import shutil
import signal

import pytest
import torch
from harness import is_running, wait_until


def assert_refused(run, result, cause):
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and cause in result.stderr, result.stderr
    assert not run.output.exists()


@pytest.mark.parametrize(
    ("overrides", "flags", "cause"),
    [
        ([], {"model": None}, "--model"),
        ([], {"model": "./no/such/model"}, "./no/such/model"),
        ([], {"model": "nobody/nothing", "env": {"HF_HUB_OFFLINE": "1"}}, "nobody/nothing"),
        ([], {"train_dataset": None}, "--train-dataset"),
        ([], {"train_dataset": "missing.jsonl"}, "missing.jsonl"),
        ([], {"val_dataset": "missing.jsonl"}, "missing.jsonl"),
        ([], {"agent": None}, "--agent"),
        ([], {"agent": "no-such-agent"}, "no-such-agent"),
        ([], {"agent": "python3 missing.py"}, "missing.py"),
        ([], {"evaluator": None}, "--evaluator"),
        ([], {"evaluator": "maths"}, "built in: math"),
        ([], {"config": "missing.yaml"}, "missing.yaml"),
        ([], {"lr": "fast"}, "training.lr"),
        ([], {"group_size": 1}, "group_size"),
        ([], {"temperature": 0}, "temperature"),
        (["sampling.top_p=0.8"], {}, "top_p"),
        (["training.total_step=3"], {}, "the nearest is `training.total_steps`"),
        pytest.param([], {"device": "cuda"}, "CUDA", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="GPU")),
    ],
)
def test_a_mistake_is_one_line(run, overrides, flags, cause):
    assert_refused(run, run.attempt(*overrides, **flags), cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"intermediate_size": 96}, "shape"),
        ({"num_hidden_layers": 3}, "missing"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(run, tiny_model, tmp_path, change, cause):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "config.json").write_text(json.dumps({**json.loads((model / "config.json").read_text()), **change}))
    assert_refused(run, run.attempt(model=model), cause)


def test_an_existing_folder_is_never_overwritten(run):
    metrics = run.train().metrics
    result = run.attempt()
    assert result.returncode == 1 and "--resume" in result.stderr
    assert run.metrics == metrics


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_no_child_process(run, tmp_path, how):
    pids = tmp_path / "pids"
    pids.touch()
    trainer = run.start(agent=f"""sh -c 'trap "" INT TERM; sleep 600 & echo $$ $! >> {pids}; wait'""")
    wait_until(lambda: len(pids.read_text().split()) == 16)
    assert all(map(is_running, pids.read_text().split()))
    trainer.send_signal(how)
    assert trainer.wait(20) == 130
    wait_until(lambda: not any(map(is_running, pids.read_text().split())), seconds=2)


@pytest.mark.parametrize(("logger", "cause"), [("mlflow", "MLFLOW_TRACKING_URI"), ("wandb", "the package `wandb`")])
def test_a_tracker_that_could_never_work_is_refused(run, logger, cause):
    result = run.attempt(f"logger=[{logger}]", "python.program=python3 -S", env={"MLFLOW_TRACKING_URI": ""})
    assert cause in result.stderr and not run.output.exists()
