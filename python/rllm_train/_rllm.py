"""Gives the flows and evaluators of the Python package rLLM its own types, and reads those that they return."""

import collections
import inspect
import sys
from typing import Any

from rllm_train.types import AgentConfig, Episode, Step, Task, Trajectory

UNNAMED = "default_traj_name"
TERMINATION_REASONS = {"env_done", "max_prompt_length_exceeded", "max_response_length_exceeded", "max_turns_exceeded"}


def is_theirs(value: object) -> bool:
    """Whether a value, or a class, is of a type that rLLM defines."""
    kind = value if isinstance(value, type) else type(value)
    return any(base.__module__.partition(".")[0] == "rllm" for base in kind.__mro__)


def is_written_for_rllm(target: object, function: object) -> bool:
    """Whether it has one of rLLM's decorators or base classes, or its module has imported rLLM's types."""
    types = sys.modules.get("rllm.types")
    if types is None:
        return False
    names = getattr(inspect.unwrap(function) if callable(function) else function, "__globals__", {})
    theirs = [types, types.Task, types.Episode, types.Trajectory]
    return is_theirs(target) or any(value is kind for value in names.values() for kind in theirs)


def their_task(task: Task) -> Any:
    return sys.modules["rllm.types"].Task(id=task.id, instruction=task.instruction or "", metadata=task.metadata)


def their_config(config: AgentConfig) -> Any:
    theirs = sys.modules["rllm.types"].AgentConfig(
        base_url=config.base_url, model=config.model, session_uid=config.session_uid, is_validation=config.is_validation
    )
    theirs.api_key = config.api_key
    return theirs


def their_episode(episode: Episode) -> Any:
    types = sys.modules["rllm.types"]
    trajectories = [
        types.Trajectory(
            uid=trajectory.uid,
            name=trajectory.name,
            steps=[_their_step(step) for step in trajectory.steps],
            reward=trajectory.reward,
            output=trajectory.output,
            signals=trajectory.signals,
            metadata=trajectory.metadata,
        )
        for trajectory in episode.trajectories
    ]
    return types.Episode(
        id=episode.id,
        task=episode.task and episode.task.metadata,
        termination_reason=_their_reason(episode.termination_reason),
        is_correct=episode.is_correct,
        trajectories=trajectories,
        artifacts=episode.artifacts,
        metrics=episode.metrics,
        metadata=episode.metadata,
    )


def _their_reason(reason: str | None) -> Any:
    # Code that compares it with a member of their enum has imported that enum, which is slow to import.
    workflow = sys.modules.get("rllm.workflows.workflow")
    return workflow.TerminationReason(reason) if workflow and reason else reason


def _their_step(step: Step) -> Any:
    return sys.modules["rllm.types"].Step(
        id=step.id,
        input=step.input,
        output=step.model_response,
        action=step.action,
        reward=step.reward or 0.0,
        done=step.done,
        metadata=step.metadata,
        prompt_ids=step.prompt_ids,
        response_ids=step.response_ids,
        logprobs=step.logprobs,
        chat_completions=step.chat_completions,
        observation=step.metadata.get("observation"),
        thought=step.metadata.get("thought", step.thought),
        model_response=step.model_response,
        weight_version=step.weight_version,
    )


def our_result(result: Any) -> Any:
    """One of their episodes or trajectories as ours. Anything else stays as it is."""
    if not is_theirs(result):
        return result
    if not hasattr(result, "trajectories"):
        return Episode(trajectories=_our_trajectories([result]))
    reason = getattr(result.termination_reason, "value", result.termination_reason)
    numbers = {name: value for name, value in result.metrics.items() if isinstance(value, int | float)}
    others = {name: value for name, value in result.metrics.items() if name not in numbers}
    return Episode(
        trajectories=_our_trajectories(result.trajectories),
        artifacts=result.artifacts,
        is_correct=bool(result.is_correct),
        termination_reason=reason if reason in TERMINATION_REASONS else None,
        metrics={name: float(value) for name, value in numbers.items()},
        metadata={**others, **result.metadata},
    )


def _our_trajectories(trajectories: list[Any]) -> list[Trajectory]:
    replies = collections.Counter(_reply(step) for trajectory in trajectories for step in trajectory.steps)
    return [
        Trajectory(
            name="agent" if trajectory.name == UNNAMED else trajectory.name,
            steps=[_our_step(step, is_unique=replies[_reply(step)] == 1) for step in trajectory.steps],
            uid=trajectory.uid,
            reward=trajectory.reward,
            output=trajectory.output,
            signals=trajectory.signals,
            metadata=trajectory.metadata or {},
        )
        for trajectory in trajectories
    ]


def _reply(step: Any) -> str | None:
    """The text of the reply that a step stands for, if the step shows it."""
    last = step.chat_completions[-1] if step.chat_completions else {}
    if last.get("role") == "assistant" and isinstance(last.get("content") or "", str):
        return str(last.get("content") or "")
    if step.model_response:
        return str(step.model_response)
    return step.output if isinstance(step.output, str) else None


def _our_step(step: Any, *, is_unique: bool) -> Step:
    sent = list(step.chat_completions)
    if sent and sent[-1].get("role") == "assistant":
        sent.pop()
    metadata = dict(step.metadata or {})
    for name in ("thought", "observation"):
        if getattr(step, name) not in (None, ""):
            metadata[name] = getattr(step, name)
    return Step(
        # Unless the flow has set it, their id is random.
        id=step.id if "id" in step.model_fields_set else "",
        # Each step repeats the conversation, all of which is needed only to tell equal replies apart.
        input=sent[-1:] if is_unique else sent,
        output=_reply(step),
        action=step.action.action if is_theirs(step.action) and hasattr(step.action, "action") else step.action,
        # Their steps have a reward of 0 unless one is set.
        reward=step.reward if "reward" in step.model_fields_set else None,
        advantage=step.advantage,
        metadata=metadata,
    )
