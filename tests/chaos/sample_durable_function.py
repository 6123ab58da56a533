"""The durable function in the store samples, with a large field and a search field. 0.1.0 has neither."""

import asyncio

from pydantic import BaseModel

from handrail import WorkflowContext, workflow
from tests.chaos.sample_workflows import create_approval, double_number

LEDGER = {"customer": "Acme Tools", "rows": [f"row {number}" for number in range(5000)]}


class Ledger(BaseModel):
    customer: str
    rows: list[str]
    total: int = 0


def count_rows(ledger: Ledger) -> Ledger:
    return ledger.model_copy(update={"total": len(ledger.rows)})


approval = create_approval()


@workflow(name="durable_function", search_fields=["customer"])
async def audit_ledger(ledger: Ledger, ctx: WorkflowContext) -> int:
    counted = await ctx.call(count_rows, ledger)
    approved, doubled = await asyncio.gather(ctx.call(approval, counted), ctx.call(double_number, 2))
    return approved.total + len(approved.rows) + doubled
