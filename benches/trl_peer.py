"""GRPO steps on TRL with its own generation, timed. The one argument is the workload, as JSON.

A task with an `answer` is rewarded if that is the reply's last number, and any other at random.
"""

import json
import random
import re
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def reward(completions: list[Any], answer: list[int] | None = None, **_: Any) -> list[float]:
    if answer is None:
        return [random.random() for _ in completions]
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


def main(work: dict[str, Any]) -> None:
    on_gpu, rank = torch.cuda.is_available() and not work["cpu"], work["lora_rank"]
    marks: list[float] = []

    def mark(*_: Any, **__: Any) -> None:
        if on_gpu:
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    clock = TrainerCallback()
    clock.on_train_begin = clock.on_step_end = mark
    # On a GPU, one backward pass over the whole step would not fit.
    parts = work["group_size"] if on_gpu else 1
    trainer = GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(work["model"], dtype=torch.bfloat16 if on_gpu else torch.float32),
        processing_class=PreTrainedTokenizerFast.from_pretrained(work["model"]),
        reward_funcs=reward,
        train_dataset=Dataset.from_list([json.loads(task) for task in Path(work["tasks"]).read_text().splitlines()]),
        peft_config=rank and LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear"),
        callbacks=[clock],
        args=GRPOConfig(
            output_dir=work["output"],
            max_steps=work["steps"],
            per_device_train_batch_size=work["batch_size"] * work["group_size"] // parts,
            gradient_accumulation_steps=parts,
            num_generations=work["group_size"],
            max_completion_length=work["max_tokens"],
            learning_rate=work["lr"],
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            seed=work["seed"],
            use_cpu=not on_gpu,
            bf16=on_gpu,
            # On by default. It is slower, and only a GPU needs the memory.
            gradient_checkpointing=on_gpu,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        ),
    )
    trainer.train()
    peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    logged = [entry for entry in trainer.state.log_history if "reward" in entry]
    with Path(work["output"], "metrics.jsonl").open("w") as metrics:
        for entry, start, end in zip(logged, marks, marks[1:], strict=False):
            step = {"time/step_s": end - start, "reward/mean": entry["reward"], "peak_bytes": peak}
            print(json.dumps(step | {"response_length/mean": entry["completions/mean_length"]}), file=metrics)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
