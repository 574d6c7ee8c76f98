"""Types with the fields and defaults of rLLM's."""

import uuid
from typing import Any

from pydantic import BaseModel, Field


class Open(BaseModel, extra="allow"):
    metadata: dict = {}


class Task(Open):
    instruction: str


class AgentConfig(Open):
    base_url: str


class Step(Open):
    id: str = Field(default_factory=lambda: str(uuid.uuid4()))
    chat_completions: list = []
    model_response: str = ""
    thought: str = ""
    action: Any = None
    observation: Any = None
    output: Any = None
    reward: float = 0.0
    advantage: Any = None


class Trajectory(Open):
    uid: str = Field(default_factory=lambda: str(uuid.uuid4()))
    name: str = "default_traj_name"
    steps: list[Step] = []
    reward: float | None = None
    output: Any = None
    signals: dict = {}


class Episode(Open):
    trajectories: list[Trajectory] = []
    artifacts: dict = {}
    metrics: dict = {}
    is_correct: bool = False
    termination_reason: Any = None


class Signal(BaseModel):
    name: str
    value: float


class EvalOutput(Open):
    reward: float
    is_correct: bool
    signals: list[Signal] = []
