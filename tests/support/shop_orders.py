"""One order workflow with and without search fields, for the tests of lists and statistics."""

from pydantic import BaseModel

from handrail import Approval, Chain, Sensitive, Workflow

is_stock_available = []  # a test appends to it to make `reserve` succeed for a large order


class Customer(BaseModel):
    name: str
    iban: Sensitive[str] = "GB29NWBK60161331926819"


class Order(BaseModel):
    order_id: str
    customer: Customer
    quantity: int = 1
    note: str = ""


def reserve(order: Order) -> Order:
    if order.quantity > 100 and not is_stock_available:
        raise ValueError(f"only 100 in stock for {order.customer.iban}")
    return order


SEARCH_FIELDS = ["customer.name", "order_id"]
indexed = Workflow("indexed", reserve, search_fields=SEARCH_FIELDS)
unindexed = Workflow("unindexed", reserve)
reviewed = Workflow(
    "reviewed",
    Chain(reserve, Approval("review", roles=["manager"], timeout=None)),
    search_fields=SEARCH_FIELDS,
)
signed = Workflow("signed", Chain(reserve, Approval("sign", roles=["manager"], timeout=None)))


def build_order(order_id, customer="Acme Corp", **fields):
    return {"order_id": order_id, "customer": {"name": customer}, **fields}
