"""Enforces the `seconds` of budgets, which count working time."""

import math

from handrail import clock
from handrail.errors import BudgetExceededError
from handrail.runtime.budgets.accounts import Account, describe_budget, list_accounts, load_balances
from handrail.runtime.budgets.ledger import Ledger
from handrail.runtime.frame import Frame


def get_remaining_seconds(frame: Frame) -> float:
    """Return the working time that the enclosing budgets still allow. Suspended time is not counted."""
    time_remaining = _list_time_remaining(frame)
    return min(seconds for seconds, _ in time_remaining) if time_remaining else math.inf


def check_time(frame: Frame) -> None:
    if get_remaining_seconds(frame) <= 0:
        raise make_time_budget_error(frame)


def make_time_budget_error(frame: Frame) -> BudgetExceededError:
    _, account = min(_list_time_remaining(frame), key=lambda pair: pair[0])
    limit, spent = clock.to_seconds(account.limits.seconds or 0), load_balances(frame, [account])[0][1].spent
    return BudgetExceededError(
        f"{describe_budget(account)} has used up its {limit:g} seconds",
        budget=account.path, measure="seconds", limit=limit, spent={**spent._asdict(), "seconds": limit},
    )  # fmt: skip


def _list_time_remaining(frame: Frame) -> list[tuple[float, Account]]:
    if all(limits.seconds is None for _, limits in frame.node.budgets):
        return []
    elapsed, time_remaining = frame.lane.cursor.elapsed, []

    def start_clock(ledger: Ledger) -> None:
        # A resume sets the run's clock back to zero, which renews the time limit.
        ledger.started_at = elapsed if ledger.started_at is None else min(ledger.started_at, elapsed)

    for account in list_accounts(frame):
        if account.limits.seconds is not None:
            started_at = (account.ledger_ref.update(start_clock).started_at or 0) if account.path else 0
            used = elapsed - started_at + clock.now() - frame.started
            time_remaining.append((clock.to_seconds(account.limits.seconds) - used, account))
    return time_remaining
