"""A Pydantic AI agent with a typed output. It knows nothing of training."""

import sys
from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent


class Ticket(BaseModel):
    team: Literal["billing", "shipping", "technical"]


agent = Agent("openai-chat:policy", output_type=Ticket, instructions="Route the customer's message to a team.")
print(agent.run_sync(sys.argv[1]).output.team)
