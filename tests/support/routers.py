"""Orders, and the routes and tables of workflows that route them."""

from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel

from handrail import Actor, Router, Workflow
from tests.support.rule_oracle import build_table


class Supplier(BaseModel):
    certified: bool


class Order(BaseModel):
    value: Decimal
    tier: Literal["gold", "plain"] = "plain"
    supplier: Supplier | None = None
    extra: dict[str, Any] = {}


def inspect(order: Order) -> str:
    return f"inspect {order.value}"


def accept(order: Order) -> str:
    return f"accept {order.value}"


ROUTES = {"inspect": inspect, "accept": accept}


def accept_any(value: Any) -> str:
    return "accepted"


OPERATOR = Actor("operator-1", ("operator",))


def build_threshold_table(limit, label="inspect"):
    return build_table((label, ("value", "gt", limit)), default="accept")


def deploy(table, routes=ROUTES):
    """A new Workflow is what a new process or a new release has."""
    return Workflow("live", Router(table, routes))
