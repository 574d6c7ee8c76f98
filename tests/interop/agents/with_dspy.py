"""A DSPy program with a typed output, which it asks for with a `response_format`."""

import sys
from typing import Literal

import dspy


class Route(dspy.Signature):
    """Route the customer's message to a team."""

    message: str = dspy.InputField()
    team: Literal["billing", "shipping", "technical"] = dspy.OutputField()


dspy.configure(lm=dspy.LM("openai/gpt-4o-mini", cache=False), adapter=dspy.JSONAdapter())
route = dspy.Predict(Route)
examples = {"Why is my bill so high?": "billing", "It is late.": "shipping", "The screen is black.": "technical"}
route.demos = [dspy.Example(message=message, team=team) for message, team in examples.items()]
print(route(message=sys.argv[1]).team)
