"""Turns the JSON that the trainer sends into our types, and users' values into JSON."""

import dataclasses
import datetime
import decimal
import enum
import json
import math
import os
import uuid
from collections.abc import Mapping, Set
from typing import Any

from rllm_train.types import Episode, Step, Task, Trajectory


def dumps(value: Any, *, strict: bool = False) -> str:
    """A value that JSON has no form for becomes its `repr`, or an error if `strict`."""
    return json.dumps(_plain(value, strict))


def _plain(value: Any, strict: bool) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value, strict)
    if isinstance(value, float) and not math.isfinite(value):
        # Tables write a missing value so. Elsewhere the trainer refuses it wherever it needs a number.
        return None if strict else str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item, strict) for key, item in value.items()}
    if isinstance(value, list | tuple | Set):
        return [_plain(item, strict) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name), strict) for field in dataclasses.fields(value)}
    if isinstance(value, datetime.date | decimal.Decimal | os.PathLike | uuid.UUID):
        return str(value)
    # These are Pydantic's and NumPy's ways to plain values.
    for method in ("model_dump", "tolist"):
        if hasattr(value, method):
            return _plain(getattr(value, method)(), strict)
    if strict:
        raise TypeError(f"a value of the type {type(value).__name__} cannot be written as JSON")
    return repr(value)


def known_fields(kind: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in dataclasses.fields(kind) if field.name in given}


def read_task(given: Mapping[str, Any]) -> Task:
    return Task(**known_fields(Task, given))


def read_episode(given: Mapping[str, Any]) -> Episode:
    episode = Episode(**known_fields(Episode, given))
    episode.task = read_task(given["task"])
    episode.trajectories = []
    for fields in given["trajectories"]:
        steps = [Step(**known_fields(Step, step)) for step in fields["steps"]]
        episode.trajectories.append(Trajectory(**known_fields(Trajectory, {**fields, "steps": steps})))
    return episode
