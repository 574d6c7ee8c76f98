"""An agent that answers questions about a database by querying it, and the reward for its answers."""

from typing import Any

from openai import OpenAI
from rllm_train import AgentConfig, Episode, Task
from tools import SYSTEM, TOOLS, run_sql

MAX_TURNS = 3

client = OpenAI(api_key="unused")


def answer(task: Task, config: AgentConfig) -> str | None:
    chat = client.with_options(base_url=config.base_url, api_key=config.api_key).chat
    messages: list[Any] = [{"role": "system", "content": SYSTEM}, *task.messages]
    for _ in range(MAX_TURNS):
        reply: Any = chat.completions.create(model=config.model, messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            return str(reply.content)
        messages.append(reply)
        for call in reply.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": run_sql(call.function.arguments)})
    return "no answer"


def score(task: Task, episode: Episode) -> bool:
    return bool(episode.answer.strip(". \n") == task.metadata["answer"])
