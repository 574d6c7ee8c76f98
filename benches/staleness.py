"""Episodes trained a minute with `algorithm.max_staleness` 0 and 2, where the agent waits for a slow tool."""

import json
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from programs.letters import letters
from services import serve
from tiny_models import make_model

STEPS = 24


def tool_seconds() -> float:
    """The median is 0.2, and one in twenty takes 5."""
    return 5.0 if random.random() < 0.05 else random.lognormvariate(0, 0.3) * 0.2


def agent(task: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    def ask(messages: list[dict[str, str]]) -> dict[str, str]:
        body = json.dumps({"messages": messages}).encode()
        with urllib.request.urlopen(f"{config['base_url']}/chat/completions", body) as reply:
            return dict(json.load(reply)["choices"][0]["message"])

    messages = [{"role": "user", "content": task["instruction"]}]
    messages.append(ask(messages))
    time.sleep(tool_seconds())
    return {"answer": ask([*messages, {"role": "user", "content": "Again."}])["content"]}


def main(trainer: str) -> None:
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch, serve(agent) as agent_url, serve(letters) as evaluator_url:
        folder = Path(scratch)
        model, tasks = make_model("qwen2", folder / "model"), folder / "tasks.jsonl"
        tasks.write_text("".join(json.dumps({"question": f"Say {n}."}) + "\n" for n in range(100)))
        for staleness in [0, 2]:
            output = folder / str(staleness)
            flags = {"model": model, "agent": agent_url, "evaluator": evaluator_url, "train-dataset": tasks}
            flags |= {"batch-size": 8, "max-tokens": 8, "lora-rank": 4, "lr": 0.01, "max-steps": STEPS}
            command = [trainer, *(f"--{name}={value}" for name, value in flags.items()), f"--output={output}"]
            subprocess.run([*command, f"algorithm.max_staleness={staleness}"], check=True, stdout=subprocess.DEVNULL)
            steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
            trained, skipped, seconds = (
                sum(step[name] for step in steps) for name in ["episodes/total", "episodes/skipped", "time/step_s"]
            )
            print(
                f"max_staleness {staleness}: {60 * trained / seconds:.0f} episodes a minute, {skipped} dropped, "
                f"reward {steps[0]['reward/mean']:.2f} to {steps[-1]['reward/mean']:.2f}"
            )


if __name__ == "__main__":
    main(sys.argv[1])
