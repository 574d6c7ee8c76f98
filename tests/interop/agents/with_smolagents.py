"""smolagents' tool agent, which forces a call at every step."""

import sys

from smolagents import OpenAIModel, ToolCallingAgent

agent = ToolCallingAgent(tools=[], model=OpenAIModel("policy"), max_steps=2, verbosity_level=-1)
print(agent.run(sys.argv[1]))
