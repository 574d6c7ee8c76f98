"""Runs the real binaries, and reads what they leave behind."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("RLLM_BIN", ROOT / "target/release"))
CACHE = Path(os.environ.get("RLLM_CACHE", Path.home() / ".cache/rllm"))
TRAIN = BIN / "rllm-train"
GATEWAY = BIN / "rllm-gateway"
PROGRAMS = ROOT / "tests/programs"
EXAMPLES = ROOT / "flows/examples"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Processes that must not outlive the test that started them.
started = []


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def python(script, *arguments):
    """A command line for a script that needs only the standard library. Skipping `site` starts it faster."""
    return shlex.join([sys.executable, "-S", str(PROGRAMS / script), *map(str, arguments)])


def wait_until(condition, seconds=60, pause=0.005):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state != "" and not state.startswith("Z")


def node_script(script, folder, packages="node"):
    """A copy of a script, in a place from which Node finds the packages that `make` installed."""
    (folder / "node_modules").symlink_to(CACHE / packages / "node_modules")
    return shutil.copy(script, folder)


def run_agent(command, gateway, **options):
    """Runs an outside program against session `s`, with dummy keys and none of the user's settings."""
    session = f"{gateway.url}/sessions/s"
    variables = {"OPENAI_BASE_URL": f"{session}/v1", "ANTHROPIC_BASE_URL": session, "PATH": os.environ["PATH"]}
    variables |= {"OPENAI_API_KEY": "dummy", "ANTHROPIC_API_KEY": "dummy", "HOME": str(gateway.folder)}
    variables |= options.pop("env", {})
    options |= {"env": variables, "stdin": subprocess.DEVNULL, "cwd": gateway.folder, "timeout": 120}
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def export(database, *flags):
    command = [GATEWAY, "export", "--db-path", database, *flags]
    return [json.loads(line) for line in subprocess.run(command, capture_output=True, check=True).stdout.splitlines()]


class Run:
    """One run's folder. Keyword arguments are flags, and positional ones are passed as they are."""

    def __init__(self, output, *overrides, **flags):
        self.output, self.overrides, self.flags = output, overrides, flags

    def command(self, *overrides, **flags):
        given = {"output": self.output, "device": "cpu", **self.flags, **flags}
        words = [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]
        subcommand = [word for word in overrides if word in ("eval", "check", "sft")]
        return [TRAIN, *subcommand, *words, *self.overrides, *overrides[len(subcommand) :]]

    def attempt(self, *overrides, env=None, timeout=300, **flags):
        environment = {**os.environ, **(env or {})}
        command = self.command(*overrides, **flags)
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment, cwd=ROOT)

    def train(self, *overrides, **flags):
        self.result = self.attempt(*overrides, **flags)
        assert self.result.returncode == 0, self.result.stderr
        return self

    def evaluate(self, *overrides, **flags):
        for_training = dict.fromkeys(["train_dataset", "batch_size", "max_steps", "lora_rank", "lr"])
        return self.train("eval", *overrides, **for_training, **flags)

    def fine_tune(self, *overrides, **flags):
        return self.train(
            "sft", *overrides, **dict.fromkeys(["agent", "evaluator", "group_size", "max_tokens"]) | flags
        )

    def start(self, *overrides, **flags):
        started.append(subprocess.Popen(self.command(*overrides, **flags), stdout=subprocess.PIPE, text=True, cwd=ROOT))
        return started[-1]

    def wait_for_step(self, step):
        log = self.output / "metrics.jsonl"
        wait_until(lambda: log.exists() and f'{{"step":{step},' in log.read_text())

    @property
    def metrics(self):
        return read_jsonl(self.output / "metrics.jsonl")

    def series(self, name):
        return [line[name] for line in self.metrics if name in line]

    def episodes(self, step):
        return read_jsonl(self.output / f"episodes/step-{step}.jsonl")

    def checkpoint(self, step):
        return self.output / f"checkpoints/step-{step}"

    def traces(self):
        return {trace["trace_id"]: trace for trace in export(self.output / "traces.db")}
