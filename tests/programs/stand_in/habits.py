"""Flows and evaluators with the habits of those that were written for rLLM."""

import asyncio
import json
import urllib.request

import rllm
from rllm.types import Episode, EvalOutput, Signal, Step, Task, Trajectory


def take_turn(config, messages, action):
    body = json.dumps({"messages": messages}).encode()
    with urllib.request.urlopen(f"{config.base_url}/chat/completions", body) as response:
        reply = json.load(response)["choices"][0]["message"]["content"]
    messages.append({"role": "assistant", "content": reply})
    return Step(chat_completions=list(messages), model_response=reply, action=action, thought=f"why {action}")


@rllm.rollout
async def propose_and_pick(task, config):
    async def ask(name, text):
        step = await asyncio.to_thread(take_turn, config, [{"role": "user", "content": text}], text)
        return Trajectory(name=name, steps=[step])

    proposals = await asyncio.gather(*(ask("proposer", str(number)) for number in task.metadata["numbers"]))
    return Episode(trajectories=[await ask("picker", f"pick {task.metadata['answer']}"), *reversed(proposals)])


@rllm.evaluator
def by_role(task: dict, episode):
    for trajectory in episode.trajectories:
        (step,) = trajectory.steps
        assert (step.thought, step.model_response) == (f"why {step.action}", step.chat_completions[-1]["content"])
        if trajectory.name == "proposer":
            trajectory.reward = float(int(step.action) == task["answer"])
    return EvalOutput(reward=0.25, is_correct=False, signals=[Signal(name="roles", value=2)])


@rllm.rollout
async def play(task, config):
    messages, steps = [], []
    for number in task.metadata["numbers"]:
        messages.append({"role": "user", "content": f"You see {number}."})
        steps.append(take_turn(config, messages, number))
    return Episode(trajectories=[Trajectory(steps=steps)], artifacts={"won": True})


@rllm.evaluator
def outcome(task, episode):
    assert isinstance(task, Task) and episode.artifacts["won"]
    return sum(step.action for step in episode.trajectories[0].steps), True
