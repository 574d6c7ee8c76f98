"""Times `rllm-train sft` and TRL's SFTTrainer on the same rows, on the CPU in f32. Usage: RLLM_TRAIN

The rows are the 300 sums of the quickstart, each with a short answer, and then random words that share nothing.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 6
BATCH_SIZE = 8

Rows = list[dict[str, Any]]


def sums() -> Rows:
    tasks = map(json.loads, (ROOT / "configs/data/addition-train.jsonl").read_text().splitlines())
    return [{"prompt": it["prompt"], "completion": reply(f"{it['id']} makes {it['answer']}.")} for it in tasks]


def unrelated() -> Rows:
    """Each has its own system message, so that no two rows start alike."""
    words = [word for word in (ROOT / "README.md").read_text().split() if word.isalpha()]
    random.seed(0)

    def text() -> str:
        return " ".join(random.choices(words, k=random.randint(20, 80)))

    prompts = [[{"role": role, "content": text()} for role in ("system", "user")] for _ in range(STEPS * BATCH_SIZE)]
    return [{"prompt": prompt, "completion": reply(text())} for prompt in prompts]


def reply(text: str) -> Rows:
    return [{"role": "assistant", "content": text}]


def ours(rows: Rows, folder: Path) -> float:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = [f"--model={MODEL}", f"--train-dataset={folder}/rows.jsonl", f"--output={folder}/run", "--device=cpu"]
    flags += [f"--batch-size={BATCH_SIZE}", f"--max-steps={STEPS}", "--lora-rank=16", "data.shuffle=false"]
    subprocess.run([sys.argv[1], "sft", *flags], check=True, capture_output=True)
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    return float(sum(step["time/step_s"] for step in steps[1:]))


class Clock(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.monotonic())


def theirs(rows: Rows, folder: Path) -> float:
    # Recomputing activations, which TRL does by default, would only slow it down here.
    speed = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "train_sampling_strategy": "sequential"}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    settings = SFTConfig(str(folder), per_device_train_batch_size=BATCH_SIZE, max_steps=STEPS, **speed, **quiet)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    clock = Clock()
    SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows), peft_config=adapter, callbacks=[clock]).train()
    return clock.step_ends[-1] - clock.step_ends[0]


def main() -> None:
    for name, rows in [("sums", sums()), ("unrelated", unrelated())]:
        with tempfile.TemporaryDirectory() as folder:
            our_time, their_time = ours(rows, Path(folder)), theirs(rows, Path(folder))
        times = f"rllm-train {our_time:.1f} s, TRL {their_time:.1f} s"
        print(f"{name}, steps 2 to {STEPS}: {times}, {their_time / our_time:.1f} times as fast")


if __name__ == "__main__":
    main()
