"""Plays an OpenEnv environment whose action is one text. It needs `pip install openai websockets`.

Usage: rllm-train --agent openenv_agent.py:play --evaluator openenv_agent.py:score --train-dataset TASKS ...

A task's row is what `reset` takes, such as {"seed": 1}. Each rollout is one session of the server, so let the server
have as many sessions as `workflow.n_parallel_tasks`.
"""

import json
import os
from typing import Any

from openai import OpenAI
from rllm_train import AgentConfig, Episode, Retry, Task
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

URL = os.environ.get("OPENENV_URL", "ws://127.0.0.1:8000/ws")
ACTION_FIELD = os.environ.get("OPENENV_ACTION_FIELD", "message")
MAX_TURNS = 20


def ask(server: ClientConnection, kind: str, data: dict[str, Any]) -> Any:
    server.send(json.dumps({"type": kind, "data": data}))
    reply = json.loads(server.recv())
    if reply["type"] == "error":
        raise RuntimeError(reply["data"])
    return reply["data"]


def play(task: Task, config: AgentConfig) -> Episode:
    client = OpenAI(base_url=config.base_url, api_key=config.api_key)
    messages: list[Any] = []
    total = 0.0
    try:
        with connect(URL) as server:
            state = ask(server, "reset", task.metadata)
            for _ in range(MAX_TURNS):
                messages.append({"role": "user", "content": json.dumps(state["observation"])})
                reply = client.chat.completions.create(model=config.model, messages=messages).choices[0].message.content
                messages.append({"role": "assistant", "content": reply})
                state = ask(server, "step", {ACTION_FIELD: reply or ""})
                total += state["reward"] or 0
                if state["done"]:
                    break
    except (OSError, WebSocketException) as error:
        raise Retry("the environment's server was lost") from error
    return Episode(artifacts={"total": total})


def score(task: Task, episode: Episode) -> float:
    return float(episode.artifacts["total"])
