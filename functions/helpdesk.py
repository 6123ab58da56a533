"""Tools of the `helpdesk` conversation. The shop's orders are samples."""

from decimal import Decimal
from typing import Annotated, TypedDict

from pydantic import BaseModel, Field

from handrail import Approval, Context, step, tool

APPROVAL_THRESHOLD = 100


class Order(BaseModel):
    item: str
    total: Decimal
    delivery: str


class RefundRequest(TypedDict):
    order: int
    amount: Decimal


ORDERS = {
    1001: Order(item="a kettle", total=Decimal(40), delivery="in Leeds, and due on Friday"),
    1002: Order(item="a desk", total=Decimal(250), delivery="delivered on Monday"),
}


def _find_order(order: int) -> Order:
    """A real shop would also check that the order belongs to `ctx.user`."""
    if order not in ORDERS:
        raise LookupError(f"there is no order {order}")
    return ORDERS[order]


def track_parcel(order: int) -> str:
    """Find where the parcel of an order is."""
    return f"The parcel of order {order} is {_find_order(order).delivery}."


def get_invoice(order: int) -> str:
    """Get the invoice of an order."""
    found = _find_order(order)
    return f"Order {order} is for {found.item}, and {found.total} was paid."


def needs_approval(request: RefundRequest) -> bool:
    return request["amount"] > APPROVAL_THRESHOLD


@tool(approval=Approval("large_refund", roles=["manager"], when=needs_approval, editable=["amount"]))
@step(once=True)
def refund(order: int, amount: Annotated[Decimal, Field(gt=0)], ctx: Context) -> str:
    """Refund an amount of an order to the customer."""
    if amount > (total := _find_order(order).total):
        raise ValueError(f"amount {amount} exceeds the order's total of {total}")
    customer = ctx.user.id if ctx.user else "the customer"
    return f"Refunded {amount} of order {order} to {customer}."
