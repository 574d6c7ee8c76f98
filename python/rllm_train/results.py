"""What `AgentTrainer` returns and raises."""

from dataclasses import dataclass, field
from pathlib import Path


class TrainError(RuntimeError):
    """The run could not start or go on. The message is that of the `rllm-train` command."""


@dataclass
class TrainResult:
    # The run's folder.
    output: Path
    # The last step that was finished, and its checkpoint.
    step: int
    checkpoint: Path | None
    # The latest value of each metric, and all lines of `metrics.jsonl`.
    metrics: dict[str, float]
    history: list[dict[str, float]] = field(repr=False)
    # If no step taught the model anything, this says why.
    nothing_learned: str | None = None


@dataclass
class EvalResult:
    output: Path
    accuracy: float
    metrics: dict[str, float]


@dataclass
class Finding:
    topic: str
    # `ok`, `warning` or `failure`.
    severity: str
    text: str
    fix: str | None = None


@dataclass
class CheckResult:
    can_learn: bool
    findings: list[Finding]
