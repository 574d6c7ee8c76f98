"""What an agent is given and returns, and what an evaluator makes of it. docs/agents.md describes the fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from rllm_train.sandbox import Sandbox

Message = dict[str, Any]


class Retry(Exception):
    """An agent raises this for a failure that is not the model's fault, and the rollout is run again."""


@dataclass
class Task:
    """One row of a dataset. An agent gets it without the hidden fields, such as `answer`."""

    id: str = ""
    # Text, a list of chat messages, or None if the row has no instruction.
    instruction: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def messages(self) -> list[Any]:
        """The instruction as chat messages."""
        if isinstance(self.instruction, list):
            return list(self.instruction)
        return [{"role": "user", "content": self.instruction}]


@dataclass
class AgentConfig:
    """How an agent reaches its model in one rollout."""

    base_url: str
    api_key: str = field(repr=False)
    model: str
    session_uid: str
    is_validation: bool = False
    # The rollout's own folder, if the run has a sandbox.
    workdir: str | None = None
    _sandbox: Sandbox | None = field(default=None, repr=False)

    @property
    def sandbox(self) -> Sandbox:
        """Runs commands in the rollout's sandbox."""
        if self._sandbox is None:
            raise Retry("the run has no sandbox: give --sandbox, or `sandbox.kind`")
        return self._sandbox

    def base_url_for(self, name: str) -> str:
        """The endpoint whose calls go to the trajectory called `name`."""
        return f"{self.base_url.removesuffix('/v1')}/agents/{quote(name, safe='')}/v1"


@dataclass
class Step:
    """One model call. An agent that lists it gives the reply's `id`, or else the reply as `output`."""

    id: str = ""
    input: list[Message] | None = None
    # An evaluator gets the reply's message. An agent may give just its text.
    output: Any = None
    action: Any = None
    reward: float | None = None
    advantage: float | list[float] | None = None
    done: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    prompt_ids: list[int] = field(default_factory=list)
    response_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weight_version: int | None = None

    @property
    def model_response(self) -> str:
        """The reply's text."""
        text = self.output.get("content") if isinstance(self.output, dict) else self.output
        return str(text or "")

    @property
    def thought(self) -> str:
        """The reply's reasoning."""
        return str(self.output.get("reasoning_content") or "") if isinstance(self.output, dict) else ""

    @property
    def chat_completions(self) -> list[Message]:
        """The messages that were sent, and then the reply."""
        reply = self.output if isinstance(self.output, dict) else {"role": "assistant", "content": self.output}
        return [*(self.input or []), reply]


@dataclass
class Trajectory:
    """One role's calls. An evaluator may set its `reward`."""

    name: str = "agent"
    steps: list[Step] = field(default_factory=list)
    uid: str = ""
    reward: float | None = None
    output: Any = None
    signals: dict[str, float] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class Episode:
    """One rollout. An agent may leave `trajectories` empty, since its calls are recorded."""

    trajectories: list[Trajectory] = field(default_factory=list)
    artifacts: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    task: Task | None = None
    reward: float | None = None
    is_correct: bool = False
    termination_reason: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    # An evaluator gets the rollout's own folder, if the run has a sandbox.
    workdir: str | None = None

    @property
    def answer(self) -> Any:
        """What the agent returned as its answer, or else the model's last reply."""
        return self.artifacts.get("answer")


@dataclass
class Signal:
    """A named part of a score, whose mean is logged."""

    name: str
    value: float


@dataclass
class EvalOutput:
    """An episode's score. Without `is_correct`, a reward above 0 counts as solved."""

    reward: float
    is_correct: bool | None = None
    signals: dict[str, float] | list[Signal] = field(default_factory=dict)
    # Rewards by a trajectory's name or uid, and rewards and advantages by a step's id.
    trajectories: dict[str, float] = field(default_factory=dict)
    steps: dict[str, float] = field(default_factory=dict)
    advantages: dict[str, float | list[float]] = field(default_factory=dict)
    reason: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
