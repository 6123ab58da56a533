"""A manager approves an expense from a link, without signing in."""

from datetime import timedelta

from functions.expenses import check_edit, repay, send_links
from handrail import Approval, Chain, Workflow

sign_off = Approval(
    "sign_off",
    roles=["manager"],
    timeout=timedelta(days=7),
    editable=["amount"],
    validate=check_edit,
    notify=send_links,
    recipients={"manager": ["manager-1"]},
)

expenses = Workflow("expenses", Chain(sign_off, repay))
