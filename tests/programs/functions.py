"""Agents and evaluators for the tests of Python functions. They need only the standard library."""

import asyncio
import json
import os
import sys
import time
import urllib.request
from pathlib import Path

from rllm_train import Episode, EvalOutput, Retry, Step, Trajectory

IMPORTED_BY = os.getpid()
if "IMPORT_LOG" in os.environ:
    with open(os.environ["IMPORT_LOG"], "a") as log:
        print("imported", file=log)


def chat(text, base_url=None):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    with urllib.request.urlopen(f"{base_url or os.environ['OPENAI_BASE_URL']}/chat/completions", body) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def solve(task, config):
    assert "answer" not in task.metadata and "HF_TOKEN" not in os.environ
    return Episode(artifacts={"answer": chat(task.instruction)}, metadata={"worker": os.getpid()})


async def solve_async(task, config):
    reply = await asyncio.to_thread(chat, task.instruction, config.base_url)
    return Episode(artifacts={"answer": reply}, metadata={"is_forked": os.getpid() != IMPORTED_BY})


def length(task, episode):
    print("measuring", task.metadata["answer"])
    return EvalOutput(len(episode.answer), signals={"calls": len(episode.trajectories[0].steps)}, reason="long")


class Constant:
    async def evaluate(self, task_data, episode):
        return task_data["answer"], False


def misbehave(task, config):
    """It does what its task says, after one reply."""
    reply, marker = chat("x"), Path(task.metadata["marker"])
    is_first = not marker.exists()
    match task.id:
        case "raises":
            raise KeyError("no such tool")
        case "exits":
            print("last words", file=sys.stderr)
            os._exit(3)
        case "hangs":
            try:
                time.sleep(600)
            finally:
                marker.touch()
        case "prints":
            for _ in range(50):
                print("\x1b[2J" + "x" * 1_000_000)
        case "retries" if is_first:
            marker.touch()
            raise Retry
        case "scores itself":
            return {"reward": 99, "trajectories": [{"reward": 99}]}
    return reply


def two_solvers(task, config):
    """It lists its steps in another order than its calls, with no ids."""
    prompts = ["first", "second", "third"]
    replies = [chat(prompt) for prompt in prompts]
    steps = [
        Step(input=[{"role": "user", "content": it}], output=reply, action=it)
        for it, reply in zip(prompts, replies, strict=True)
    ]
    return Episode([Trajectory("judge", steps[2:]), Trajectory("solver", steps[1:2]), Trajectory("solver", steps[:1])])


def by_role(task, episode):
    for trajectory in episode.trajectories:
        (step,) = trajectory.steps
        assert step.action == step.chat_completions[0]["content"]
        if step.action != "third":
            trajectory.reward = {"first": 1, "second": 2}[step.action]
    return 3


def rank(task, episodes):
    order = sorted(range(len(episodes)), key=lambda index: episodes[index].id)
    return [
        EvalOutput(order.index(n) + (it.reward or 0), reason=f"one of {len(episodes)}") for n, it in enumerate(episodes)
    ]


def one_argument(task):
    pass
