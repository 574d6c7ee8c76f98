"""An agent with one tool, on LangGraph. Usage: langgraph_agent.py QUESTION [--stream]"""

import os
import sys
from typing import Any

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


model = ChatOpenAI(model=os.environ.get("RLLM_MODEL", "default"), streaming="--stream" in sys.argv).bind_tools([add])


def think(state: MessagesState) -> dict[str, Any]:
    return {"messages": [model.invoke(state["messages"])]}


graph = StateGraph(MessagesState)
graph.add_node("think", think).add_node("tools", ToolNode([add]))
graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
print(graph.compile().invoke({"messages": [("user", sys.argv[1])]})["messages"][-1].content)
