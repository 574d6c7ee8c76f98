"""The quickstart on the local backend and through `rllm-train serve`, in turn. The seeds make both do the same work."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train(output: Path, *flags: str) -> float:
    command = [sys.argv[1], "--config", "configs/quickstart.yaml", "--output", str(output), *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    before, *steps = (json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines())
    seconds = float(statistics.mean(step["time/step_s"] for step in steps))
    print(f"{output.name}: {seconds:.2f} s a step, accuracy {before['val/accuracy']} to {steps[-1]['val/accuracy']}")
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        serve = [sys.argv[1], "serve", "--model", MODEL, "--port", "0", "--output", str(folder / "served")]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = next(iter(server.stdout or [])).split()[-1]
                remote = ["--backend", "remote", "--base-url", url]
                ratios = [train(folder / f"remote-{n}", *remote) / train(folder / f"local-{n}") for n in range(3)]
            finally:
                server.terminate()
    print(f"remote over local: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
