"""Calls a user's agent or evaluator with what it expects, and turns what it returns into what the trainer reads."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from rllm_train import _json, _rllm
from rllm_train.sandbox import Sandbox
from rllm_train.types import AgentConfig, Episode, EvalOutput, Task, Trajectory

# An object is called through the first of these that it has.
METHODS = {"agent": ["arun", "run"], "evaluator": ["evaluate"], "group_evaluator": ["evaluate_group", "evaluate"]}
PARAMETERS = {"agent": "task, config", "evaluator": "task, episode", "group_evaluator": "task, episodes"}

Wait = Callable[[Awaitable[Any]], Any]


def load(spec: str) -> object:
    """Imports `FILE.py:NAME` or `MODULE:NAME`. A file finds its neighbours, as a script does."""
    place, _, name = spec.rpartition(":")
    if place.endswith(".py"):
        path = Path(place).resolve()
        sys.path.insert(1, str(path.parent))
        target: Any = _import_file(path)
    else:
        target = importlib.import_module(place)
    return functools.reduce(getattr, name.split("."), target)


def _import_file(path: Path) -> object:
    # A file that is named as a module in use, such as `types.py`, must not take its place.
    name = path.stem if path.stem not in sys.modules else f"_user_{path.stem}"
    found = importlib.util.spec_from_file_location(name, path)
    if found is None or found.loader is None:
        raise ImportError(f"{path} cannot be imported")
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


class Function:
    """A user's function, class or object in one of the roles of `METHODS`."""

    def __init__(self, role: str, target: Any) -> None:
        self.role = role
        self.target = target() if isinstance(target, type) else target
        methods = [getattr(self.target, name) for name in METHODS[role] if hasattr(self.target, name)]
        self.call = self.target if _is_decorated(self.target) or not methods else methods[0]
        signature = self._check_signature()
        self.is_for_rllm = _rllm.is_written_for_rllm(self.target, self.call)
        code = getattr(inspect.unwrap(self.call), "__code__", None)
        self.file = code and str(Path(code.co_filename).absolute())
        self.takes_row = role != "agent" and _asks_for_row(signature)

    def _check_signature(self) -> inspect.Signature:
        try:
            signature = inspect.signature(self.call)
            signature.bind(None, None)
        except TypeError as error:
            wanted = f"the {self.role.replace('_', ' ')} must take ({PARAMETERS[self.role]})"
            raise TypeError(f"{wanted}, which {self.target!r} does not: {error}") from None
        return signature

    def answer(self, request: dict[str, Any], wait: Wait) -> Any:
        """Makes one call. `wait` runs a coroutine to its end."""
        task = _json.read_task(request["task"])
        if self.role == "agent":
            config = AgentConfig(**_json.known_fields(AgentConfig, request["config"]))
            if request.get("sandbox"):
                config._sandbox = Sandbox(**request["sandbox"])
            returned = self._invoke(task, _rllm.their_config(config) if self.is_for_rllm else config, wait)
            return self._episode(returned)

        given = request["episodes"] if self.role == "group_evaluator" else [request["episode"]]
        episodes = [_json.read_episode(episode) for episode in given]
        if self.is_for_rllm:
            episodes = [_rllm.their_episode(episode) for episode in episodes]
        before = [_rewards_in(episode) for episode in episodes]
        if self.role == "evaluator":
            return _verdict(self._invoke(task, episodes[0], wait), episodes[0], before[0])

        # The function may sort the list that it is given.
        scores = list(self._invoke(task, list(episodes), wait))
        if len(scores) != len(episodes):
            raise ValueError(f"it gave {len(scores)} scores for {len(episodes)} episodes")
        return [_verdict(*entry) for entry in zip(scores, episodes, before, strict=True)]

    def _invoke(self, task: Task, second: Any, wait: Wait) -> Any:
        first: Any = _rllm.their_task(task) if self.is_for_rllm else task
        # rLLM's own wrappers start an event loop for each call, and refuse an async evaluator.
        call = self.call.__wrapped__ if _is_decorated(self.call) and self.role != "agent" else self.call
        if _is_decorated(call) and inspect.iscoroutinefunction(call.__wrapped__):
            call = call.arun
        returned = call(task.metadata if self.takes_row else first, second)
        return wait(returned) if inspect.isawaitable(returned) else returned

    def _episode(self, returned: Any) -> Episode:
        returned = _rllm.our_result(returned)
        if isinstance(returned, Episode):
            return dataclasses.replace(returned, task=None)
        if isinstance(returned, Trajectory):
            return Episode(trajectories=[returned])
        # It may be the model's own output, so it is never read as an episode, which could hold rewards.
        return Episode(artifacts={"answer": returned})


def _is_decorated(target: object) -> bool:
    """Whether it is what `rllm.rollout` or `rllm.evaluator` makes of a function."""
    return _rllm.is_theirs(target) and hasattr(target, "__wrapped__")


def _asks_for_row(signature: inspect.Signature) -> bool:
    first = next(iter(signature.parameters.values()))
    annotation = first.annotation if isinstance(first.annotation, str) else inspect.formatannotation(first.annotation)
    is_dict = annotation.removeprefix("typing.").lower().startswith("dict") and "|" not in annotation
    return is_dict or first.name in ("task_data", "task_info")


def _rewards_in(episode: Any) -> dict[str, dict[str, Any]]:
    """All that an evaluator may set in place."""
    steps = [step for trajectory in episode.trajectories for step in trajectory.steps]
    return {
        "trajectories": {trajectory.uid: trajectory.reward for trajectory in episode.trajectories},
        "steps": {step.id: step.reward for step in steps},
        "advantages": {step.id: step.advantage for step in steps},
    }


def _verdict(score: Any, episode: Any, before: dict[str, dict[str, Any]]) -> dict[str, Any]:
    verdict = _score_fields(score)
    for field, values in _rewards_in(episode).items():
        changed = {key: value for key, value in values.items() if value != before[field].get(key)}
        if field != "advantages":
            changed = {key: float(value) for key, value in changed.items() if value is not None}
        verdict[field] = {**changed, **(verdict.get(field) or {})}
    return verdict


def _score_fields(score: Any) -> dict[str, Any]:
    if isinstance(score, Mapping):
        return dict(score)
    if isinstance(score, tuple) and len(score) == 2:
        return {"reward": float(score[0]), "is_correct": bool(score[1])}
    if isinstance(score, EvalOutput) or _rllm.is_theirs(score):
        fields = _json.known_fields(EvalOutput, vars(score))
        signals = (
            score.signals.items()
            if isinstance(score.signals, Mapping)
            else [(it.name, it.value) for it in score.signals]
        )
        fields["signals"] = {name: float(value) for name, value in signals}
        fields["is_correct"] = None if score.is_correct is None else bool(score.is_correct)
        return fields | {"reward": float(score.reward)}
    if not hasattr(score, "__float__"):
        raise TypeError(
            f"it must return a number, a boolean, (reward, is_correct) or an EvalOutput, not {score!r:.200}"
        )
    return {"reward": float(score)}
