"""Trains LLM agents with reinforcement learning. This package starts the `rllm-train` command, which does the work."""

from rllm_train._commands import gateway as gateway
from rllm_train._commands import train as train
from rllm_train.client import GatewayClient, GatewayError, Session
from rllm_train.config import TrainConfig, build_train_config
from rllm_train.results import CheckResult, EvalResult, Finding, TrainError, TrainResult
from rllm_train.sandbox import CommandResult, Sandbox
from rllm_train.trainer import AgentTrainer
from rllm_train.types import AgentConfig, Episode, EvalOutput, Retry, Signal, Step, Task, Trajectory

__all__ = [
    "AgentConfig",
    "AgentTrainer",
    "CheckResult",
    "CommandResult",
    "Episode",
    "EvalOutput",
    "EvalResult",
    "Finding",
    "GatewayClient",
    "GatewayError",
    "Retry",
    "Session",
    "Sandbox",
    "Signal",
    "Step",
    "Task",
    "TrainConfig",
    "TrainError",
    "TrainResult",
    "Trajectory",
    "build_train_config",
]
