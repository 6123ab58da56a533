"""Steps of the `expenses` workflow."""

import os
from decimal import Decimal

from pydantic import BaseModel, Field

from handrail import Context, Notice, step


class Expense(BaseModel):
    purpose: str = Field(min_length=1)
    amount: Decimal = Field(gt=0)


class Repayment(Expense):
    approved_by: str | None


@step(retries=2, grants=["links"])
def send_links(notice: Notice[Expense]) -> None:
    """On AWS, each person subscribes to the topic with a filter on their own name. Locally, it prints."""
    for recipient, link in notice.links.items():
        message = f"An expense of {notice.value.amount} waits for {recipient}: {link}"
        if topic := os.environ.get("LINKS_TOPIC"):
            import boto3

            attributes = {"person": {"DataType": "String", "StringValue": recipient}}
            boto3.client("sns").publish(TopicArn=topic, Message=message, MessageAttributes=attributes)
        else:
            print(message)


def check_edit(expense: Expense, ctx: Context) -> str | None:
    """A manager may repay less than was claimed, but not more."""
    claimed = ctx.input.amount
    return f"amount must not exceed the claimed {claimed}" if expense.amount > claimed else None


@step
def repay(expense: Expense, ctx: Context) -> Repayment:
    return Repayment(**expense.model_dump(), approved_by=ctx.approval("sign_off").by)
