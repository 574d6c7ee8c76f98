"""Evaluations in a sandbox, with a model that has the shell run each task's instruction."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import TRAIN, read_jsonl, started, write_jsonl


def obedient_model(messages, **_):
    """It runs the lines of its instruction one by one, and answers with what they all printed."""
    commands = messages[0]["content"].split("\n")
    results = [message["content"] for message in messages if message["role"] == "tool"]
    reply = {"role": "assistant", "content": "\n".join(results)}
    if len(results) < len(commands):
        function = {"name": "shell", "arguments": json.dumps({"command": commands[len(results)]})}
        reply["tool_calls"] = [{"id": f"call{len(results)}", "type": "function", "function": function}]
    return {"id": os.urandom(8).hex(), "choices": [{"index": 0, "message": reply, "finish_reason": "stop"}]}


def skip_without_namespaces():
    tried = subprocess.run(["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"], capture_output=True, text=True)
    if tried.returncode != 0:
        pytest.skip(f"the kernel forbids bubblewrap: {tried.stderr}")


def processes_with(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if mark.encode() in path.read_bytes():
                found.append(path.parent.name)
        except OSError:
            pass
    return found


class Project:
    """A user's folder, from which commands are run. It has a temporary folder of its own."""

    def __init__(self, folder, model_url, *flags):
        self.folder, self.flags = folder / "project", flags
        self.folder.mkdir()
        self.temporary = folder / "t"
        self.temporary.mkdir()
        self.model_url = model_url
        self.variables = {"TMPDIR": str(self.temporary), "MADE_UP_SECRET": "hunter2"}
        self.runs = 0

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)
        return self.folder / name

    def start(self, tasks, *arguments, **fields):
        """`tasks` is a dataset's path, or gives ids to instructions."""
        if isinstance(tasks, dict):
            rows = [{"id": name, "question": text, "answer": "sesame", **fields} for name, text in tasks.items()]
            tasks = write_jsonl(self.folder / "tasks.jsonl", rows)
        self.runs += 1
        self.output = self.folder / f"runs/{self.runs}"
        flags = [f"--base-url={self.model_url}/v1", "--model=m", f"--val-dataset={tasks}", f"--output={self.output}"]
        return self.launch("eval", *flags, "--agent=shell", *self.flags, *arguments)

    def launch(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen([TRAIN, *arguments], cwd=self.folder, env=os.environ | self.variables, **pipes))
        return started[-1]

    def refusal(self, *arguments, **fields):
        process = self.start(*arguments, **fields)
        printed = process.communicate(timeout=120)[0]
        assert process.returncode == 1, printed
        return printed

    def evaluate(self, *arguments, **fields):
        """Returns the episodes by their tasks' ids."""
        process = self.start(*arguments, **fields)
        self.printed = process.communicate(timeout=300)[0]
        assert process.returncode == 0, self.printed
        assert not self.sandboxes()
        return {episode["task"]["id"]: episode for episode in read_jsonl(self.output / "episodes/step-0.jsonl")}

    def answers(self, *arguments, **fields):
        episodes = self.evaluate(*arguments, "--evaluator=exact", **fields)
        return {name: episode["artifacts"].get("answer") for name, episode in episodes.items()}

    def rewards(self, *arguments, **fields):
        return {name: episode["reward"] for name, episode in self.evaluate(*arguments, **fields).items()}

    def sandboxes(self):
        return list(self.temporary.glob("rllm-*/rollout"))
