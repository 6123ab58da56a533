"""An agent whose run has each part of a transcript."""

import time

from handrail import Agent, Budget, Workflow
from handrail.models.base import CacheUsage, ModelError, Reply
from handrail.testing import ScriptedModel, tool_call

TOOL_SECONDS = 0.05


def find_order(order: int) -> dict:
    """Find an order."""
    time.sleep(TOOL_SECONDS)
    return {"order": order, "city": "Leeds"}


def check_stock(sku: str) -> int:
    """Count the stock of an item."""
    raise LookupError(f"no item {sku}")


def build_support_workflow():
    """Its agent is throttled, calls two tools, meets a server error, and answers from a cached prompt."""
    model = ScriptedModel(
        ModelError("throttled", "slow down", retry_after=0.1),
        [tool_call("find_order", order=7), tool_call("check_stock", sku="<b>A-1</b>")],
        ModelError("unavailable", "overloaded"),
        Reply("It is in Leeds.", input_tokens=1000, output_tokens=10, cache=CacheUsage(900, 0)),
    )
    agent = Agent(
        "clerk",
        instructions="You are the clerk.",
        prompt="Where is order {input}?",
        input=int,
        tools=[find_order, check_stock],
        model=model,
        backoff=0.1,
    )
    return Workflow("support", agent, budget=Budget(dollars=1, calls=10, prices={"scripted": (3, 15)}))
