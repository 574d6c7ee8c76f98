"""The commands, installed outside the checkout, train a step with no variable set."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import PROGRAMS, ROOT, read_jsonl
from tinker_servers import TinkerServer

# Cargo builds in a fresh folder otherwise.
BUILD = os.environ | {"CARGO_TARGET_DIR": str((ROOT / os.environ.get("CARGO_TARGET_DIR", "target")).resolve())}


def assert_trains_the_demo(commands, folder, *flags):
    def run(*words):
        return subprocess.run(words, env={}, cwd=folder, check=True, capture_output=True, text=True).stdout

    assert run(commands / "rllm-gateway", "--version") == "rllm-gateway 0.1.0\n"
    run(commands / "rllm-train", "demo", "--max-steps=1", "--output=run", *flags)
    assert read_jsonl(folder / "run/metrics.jsonl")[1]["tokens/trained"] > 0


SCRIPT = """
import sys
from functions import length, solve
from rllm_train import AgentTrainer, build_train_config

model, backend, *overrides = sys.argv[1:]
config = build_train_config(model_name=model, batch_size=1, max_tokens=8, lora_rank=4, overrides=overrides)
rows = [{"question": "q", "answer": 1}]
trainer = AgentTrainer(agent_flow=solve, evaluator=length, train_dataset=rows, config=config, backend=backend)
assert trainer.train().metrics["tokens/trained"] > 0 and "torch" not in sys.modules
"""


def assert_trains_from_python(folder, *arguments):
    shutil.copy(PROGRAMS / "functions.py", folder)
    subprocess.run([folder / "venv/bin/python", "-c", SCRIPT, *arguments], env={}, cwd=folder, check=True)


def test_the_small_wheel_trains_remotely_without_libtorch(tiny_model, tmp_path):
    # The server is the checkout's own command, which building the wheels must leave working.
    server = TinkerServer(tiny_model(), tmp_path / "served")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    wheel = max(ROOT.glob("dist/rllm_train_lite-*.whl"), key=os.path.getmtime)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "--quiet", "--no-index", wheel], check=True)
    assert_trains_the_demo(
        tmp_path / "venv/bin", tmp_path, "--model", tiny_model(), "--backend=remote", f"--base-url={server.url}"
    )
    assert_trains_from_python(tmp_path, tiny_model(), "remote", f"remote.base_url={server.url}")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip(source, tiny_model, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    package = (
        max(ROOT.glob("dist/rllm_train-*.whl"), key=os.path.getmtime) if source == "wheel" else f"git+file://{ROOT}"
    )
    subprocess.run([tmp_path / "venv/bin/pip", "install", "--quiet", package], env=BUILD, check=True)
    assert_trains_the_demo(tmp_path / "venv/bin", tmp_path, "--model", tiny_model())
    assert_trains_from_python(tmp_path, tiny_model(), "local")
    (command,) = tmp_path.glob("venv/lib/*/site-packages/rllm_train/bin/rllm-train")
    libraries = subprocess.run(["ldd", command], env={}, capture_output=True, text=True).stdout
    assert f"libtorch.so => {tmp_path}/venv" in libraries
    # The next needs its room.
    subprocess.run(["rm", "-r", tmp_path / "venv"], check=True)


def test_cargo_gives_the_gateway_and_the_remote_trainer_without_libtorch(tiny_model, tmp_path):
    variables = {name: value for name, value in BUILD.items() if name != "LIBTORCH"}
    server = TinkerServer(tiny_model(), tmp_path / "served")
    install = [
        "cargo",
        "install",
        "--locked",
        "--git",
        f"file://{ROOT}",
        "--root",
        tmp_path,
        "rllm-gateway",
        "rllm-train",
    ]
    subprocess.run(install, env=variables | {"CARGO_TARGET_DIR": str(tmp_path / "target")}, check=True)
    assert b"torch" not in subprocess.run(["ldd", tmp_path / "bin/rllm-train"], capture_output=True).stdout
    assert_trains_the_demo(
        tmp_path / "bin", tmp_path, "--model", tiny_model(), "--backend=remote", f"--base-url={server.url}"
    )
