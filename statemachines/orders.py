"""A table sends each order down one of four chains. A large one waits for a manager."""

from datetime import timedelta

from functions.orders import (
    book,
    check_edit,
    decline,
    discount,
    note_approver,
    price,
    send_by_courier,
    send_by_licensed_carrier,
)
from handrail import Approval, Chain, Escalation, Router, Workflow

sign_off = Approval(
    "sign_off",
    roles=["manager"],
    timeout=timedelta(days=3),
    escalate=Escalation(after=timedelta(days=1), roles=["director"]),
    editable=["goods", "fees"],
    validate=check_edit,
    on_reject=decline,
)

orders = Workflow(
    "orders",
    Router(
        "orders.yaml",
        routes={
            "large": Chain(price, discount, sign_off, book, note_approver),
            "restricted": Chain(price, send_by_licensed_carrier, book),
            "express": Chain(price, send_by_courier, book),
            "standard": Chain(price, book),
        },
    ),
)
