"""An agent with one tool, on the openai package. Usage: openai_agent.py QUESTION"""

import json
import os
import sys
from typing import Any

from openai import OpenAI

NUMBERS = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}, "required": ["a", "b"]}
TOOLS: list[Any] = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": NUMBERS}}]


def add(arguments: str) -> str:
    try:
        numbers = json.loads(arguments)
        return str(numbers["a"] + numbers["b"])
    except (ValueError, KeyError, TypeError) as error:
        # The model's mistake is the model's to read. A crash would only get the rollout left out.
        return f"Error: {error!r}"


def solve(question: str, client: OpenAI, model: str) -> str:
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(8):
        reply = client.chat.completions.create(model=model, messages=messages, tools=TOOLS).choices[0].message
        messages.append(reply)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            if call.type == "function":
                messages.append({"role": "tool", "tool_call_id": call.id, "content": add(call.function.arguments)})
    return reply.content or ""


if __name__ == "__main__":
    print(solve(sys.argv[1], OpenAI(), os.environ.get("RLLM_MODEL", "default")))
