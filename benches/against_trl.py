"""Times rllm-train and TRL on the quickstart workload, one after the other, on the CPU in f32.

Usage: against_trl.py RLLM_TRAIN [--seed N]. Run it on a quiet machine.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 7

Steps = list[dict[str, float]]


def train_with_trl(output: Path, seed: int) -> None:
    """The same model, tasks, batch, adapter and optimizer as configs/quickstart.yaml, at a constant rate."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    def last_number_is_right(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
        numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
        return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]

    marks: list[float] = []
    clock = TrainerCallback()
    clock.on_train_begin = clock.on_step_end = lambda *_, **__: marks.append(time.perf_counter())
    tasks = (ROOT / "configs/data/addition-train.jsonl").read_text().splitlines()
    trainer = GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        reward_funcs=last_number_is_right,
        train_dataset=Dataset.from_list([json.loads(task) for task in tasks]),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[clock],
        args=GRPOConfig(
            output_dir=str(output),
            max_steps=STEPS,
            per_device_train_batch_size=64,
            num_generations=8,
            max_completion_length=16,
            learning_rate=5e-4,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            seed=seed,
            use_cpu=True,
            bf16=False,
            # On by default, and slower.
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        ),
    )
    trainer.train()
    logged = [entry for entry in trainer.state.log_history if "reward" in entry]
    with (output / "metrics.jsonl").open("w") as metrics:
        for entry, start, end in zip(logged, marks, marks[1:], strict=False):
            step = {
                "time/step_s": end - start,
                "reward/mean": entry["reward"],
                "response_length/mean": entry["completions/mean_length"],
            }
            print(json.dumps(step), file=metrics)


def measure(command: list[str]) -> tuple[Steps, float]:
    """Runs a trainer to its end. Returns its metrics and its peak memory in GB."""
    with tempfile.TemporaryDirectory() as output:
        process = subprocess.Popen([*command, "--output", output], cwd=ROOT, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command[0]} failed")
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
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.output:
        return train_with_trl(args.output, args.seed)

    binary = str(args.rllm_train.resolve())
    settings = ["training.lr_schedule=constant", "training.val_before_train=false", "data.val=null"]
    flags = ["--config", "configs/quickstart.yaml", "--device", "cpu", "--max-steps", str(STEPS)]
    ours = report("rllm-train", *measure([binary, *flags, *settings, f"training.seed={args.seed}"]))
    theirs = report("TRL", *measure([sys.executable, str(Path(__file__).resolve()), binary, "--seed", str(args.seed)]))
    print(f"rllm-train is {theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    main()
