"""An agent with one tool, on the OpenAI Agents SDK. Usage: agents_sdk_agent.py QUESTION [--stream]"""

import asyncio
import sys

from agents import Agent, Runner, function_tool, set_tracing_disabled


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


async def main() -> None:
    # By default the SDK sends each run to OpenAI.
    set_tracing_disabled(True)
    # No model is named: the SDK would take `Org/` for a provider, and the gateway replaces the name anyway.
    agent = Agent(name="adder", instructions="Use the tool.", tools=[function_tool(add)])
    if "--stream" in sys.argv:
        run = Runner.run_streamed(agent, sys.argv[1])
        async for _ in run.stream_events():
            pass
    else:
        run = await Runner.run(agent, sys.argv[1])
    print(run.final_output)


asyncio.run(main())
