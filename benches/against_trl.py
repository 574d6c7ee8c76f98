"""Times rllm-train and TRL on the quickstart workload, one after the other, on the CPU in f32.

Usage: against_trl.py RLLM_TRAIN [--seed N]. Run it on a quiet machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 7

Steps = list[dict[str, float]]


def trl(seed: int, output: str) -> list[str]:
    """The same model, tasks, batch, adapter and optimizer as configs/quickstart.yaml, at a constant rate."""
    work = {"model": MODEL, "tasks": "configs/data/addition-train.jsonl", "output": output, "steps": STEPS, "cpu": True}
    work |= {"batch_size": 8, "group_size": 8, "max_tokens": 16, "lora_rank": 16, "lr": 5e-4, "seed": seed}
    return [sys.executable, "benches/trl_peer.py", json.dumps(work)]


def measure(command: Callable[[str], list[str]]) -> tuple[Steps, float]:
    """Runs a trainer to its end. Returns its metrics and its peak memory in GB."""
    with tempfile.TemporaryDirectory() as output:
        process = subprocess.Popen(command(output), cwd=ROOT, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command(output)[0]} failed")
        steps = [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]
    return steps, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def report(name: str, steps: Steps, peak_gb: float) -> float:
    """Prints a trainer's figures, and returns its time without the first step, which warms up."""
    seconds = sum(step["time/step_s"] for step in steps[1:])
    print(f"{name}: steps 2 to {STEPS} in {seconds:.1f} s, peak memory {peak_gb:.2f} GB")
    for label, key in [("seconds", "time/step_s"), ("reward", "reward/mean"), ("length", "response_length/mean")]:
        print(f"  {label:8}", *(f"{step[key]:6.2f}" for step in steps), flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rllm_train", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    binary = str(args.rllm_train.resolve())
    settings = ["training.lr_schedule=constant", "training.val_before_train=false", "data.val=null"]
    flags = ["--config", "configs/quickstart.yaml", "--device", "cpu", "--max-steps", str(STEPS)]
    command = [binary, *flags, *settings, f"training.seed={args.seed}"]
    ours = report("rllm-train", *measure(lambda output: [*command, "--output", output]))
    theirs = report("TRL", *measure(lambda output: trl(args.seed, output)))
    print(f"rllm-train is {theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    main()
