"""Times the README's Python example beside the built-in agent, on the quickstart. Usage: FOLDER_OF_THE_COMMANDS"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SEEDS = range(3)


def train(command: list[str], seed: int) -> list[float]:
    """Returns the seconds that each step took."""
    with tempfile.TemporaryDirectory() as name:
        configs = Path(name, "configs")
        configs.mkdir()
        (configs / "data").symlink_to(ROOT / "configs/data")
        settings = (ROOT / "configs/quickstart.yaml").read_text()
        settings = settings.replace("\ntraining:\n", f"\noutput: run\ntraining:\n  seed: {seed}\n")
        (configs / "quickstart.yaml").write_text(settings)
        variables = {"PATH": f"{Path(sys.argv[1]).resolve()}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT / "python")}
        subprocess.run(command, cwd=name, env=os.environ | variables, check=True, capture_output=True)
        lines = [json.loads(line) for line in Path(name, "run/metrics.jsonl").read_text().splitlines()]
    print(f"{Path(command[0]).name}, seed {seed}: {lines[0]['val/accuracy']} to {lines[-1]['val/accuracy']}")
    return [line["time/step_s"] for line in lines[1:]]


def main() -> None:
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    built_in: list[float] = []
    python: list[float] = []
    for seed in SEEDS:
        built_in += train(["rllm-train", "--config", "configs/quickstart.yaml"], seed)
        python += train([sys.executable, "-c", example], seed)
    for average in (statistics.mean, statistics.median):
        ours, theirs = average(built_in), average(python)
        print(f"{average.__name__} step: built in {ours:.2f} s, Python {theirs:.2f} s, ratio {theirs / ours:.2f}")


if __name__ == "__main__":
    main()
