"""Trains on a taskset of the package `verifiers`, with that taskset's own harness and rewards.

Usage: python verifiers_agent.py TASKSET [KEY=VALUE ...]
"""

import itertools
import sys

import verifiers.v1 as vf
from rllm_train import AgentConfig, AgentTrainer, Episode, Task, build_train_config
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

# Unless it is told otherwise, verifiers runs each rollout in its maker's cloud.
settings = {"taskset": {"id": sys.argv[1]}, "agent": {"runtime": {"type": "subprocess"}}}
environment = load_environment(resolve_env_config(settings))
# A taskset may be endless.
tasks = list(itertools.islice(environment.taskset, 1000))


async def play(task: Task, config: AgentConfig) -> Episode:
    client = vf.EvalClientConfig(base_url=config.base_url, api_key_var="OPENAI_API_KEY")
    async with environment.serving():
        played = await environment.run_episode(tasks[task.metadata["index"]], vf.ModelContext(config.model, client))
    if not played.ok:
        raise RuntimeError(played.errors or [trace.errors for trace in played.traces])
    (trace,) = played.traces
    return Episode(artifacts={"answer": trace.last_reply, "reward": trace.reward})


def score(task: Task, episode: Episode) -> float:
    return float(episode.artifacts["reward"])


config = build_train_config(model_name="HuggingFaceTB/SmolLM2-135M-Instruct", overrides=sys.argv[2:])
rows = [{"index": index} for index in range(len(tasks))]
AgentTrainer(agent_flow=play, evaluator=score, train_dataset=rows, config=config).train()
