"""A Pydantic AI agent with a typed output. It knows nothing of training."""

from pydantic import BaseModel
from pydantic_ai import Agent


class Order(BaseModel):
    product: str
    quantity: int


def take_order(task, config):
    agent = Agent("openai-chat:policy", output_type=Order, instructions="Record the customer's order.")
    order = agent.run_sync(task.instruction).output
    return f"{order.quantity} {order.product}"


def score(task, episode):
    """Each field that is right earns half."""
    given, wanted = episode.answer.split(" ", 1), task.metadata["answer"].split(" ", 1)
    return (given[0] == wanted[0]) / 2 + (given[1] == wanted[1]) / 2
