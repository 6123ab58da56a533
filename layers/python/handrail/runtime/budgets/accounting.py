"""Records the usage of model calls, and reports and divides what remains of the budgets."""

from collections.abc import Mapping, Sequence
from functools import partial

from handrail.journal.header import RecordedUsage
from handrail.models.base import NO_CACHE_USAGE, CacheUsage
from handrail.runtime.budgets.accounts import (
    Account,
    get_ledger_ref,
    list_accounts,
    load_balances,
    make_exceeded_error,
)
from handrail.runtime.budgets.ledger import UNLIMITED, Amount, Ledger
from handrail.runtime.budgets.pricing import get_pricing
from handrail.runtime.budgets.shared_accounts import SharedAccount, check_overspending, list_shared_accounts
from handrail.runtime.budgets.step_views import RemainingBudget, validate_usage
from handrail.runtime.budgets.time_limits import get_remaining_seconds
from handrail.runtime.frame import USAGE_CHECKPOINT, Frame
from handrail.serialization.contracts import Payload


def get_remaining(frame: Frame) -> RemainingBudget:
    """Return the remainder of the enclosing budgets, less their open reservations."""
    available_amounts = [
        effective_limit.subtract(ledger.committed)
        for _, ledger, effective_limit in load_balances(frame, list_accounts(frame))
    ] + [shared.limit.subtract(shared.load_balance().committed) for shared in list_shared_accounts(frame)]
    tokens, dollars, calls = (
        max(0, min(measure)) for measure in zip(UNLIMITED, *available_amounts, strict=True)
    )
    return RemainingBudget(tokens, dollars, calls, max(0, get_remaining_seconds(frame)))


def report_usage(
    frame: Frame, model: str, input_tokens: int, output_tokens: int, cost: float | None = None
) -> None:
    """Charge a model call that a step made directly. Raise BudgetExceededError if it exceeds a limit."""
    validate_usage(input_tokens, output_tokens, cost)
    if cost is None and (price := get_pricing(frame, model)):
        cost = price(input_tokens, output_tokens)
    usage, accounts = build_usage(model, input_tokens, output_tokens, cost), list_accounts(frame)

    def charge(ledger: Ledger) -> None:
        ledger.spent = ledger.spent.add(Amount.from_usage(usage))

    for account in accounts:
        account.ledger_ref.update(charge)
    for shared in (shared_accounts := list_shared_accounts(frame)):
        shared.ledger.charge(shared.lane, Amount.from_usage(usage), shared.limit)
    frame.save_checkpoint(USAGE_CHECKPOINT, Payload.from_value(None), usage.to_info())
    _check_accounts(frame, accounts, shared_accounts)


def check_limits(frame: Frame) -> None:
    """Raise BudgetExceededError if more is spent than an enclosing budget allows."""
    _check_accounts(frame, list_accounts(frame), list_shared_accounts(frame))


def _check_accounts(
    frame: Frame, accounts: Sequence[Account], shared_accounts: Sequence[SharedAccount]
) -> None:
    check_overspending(frame, shared_accounts)
    for account, ledger, effective_limit in load_balances(frame, accounts):
        if measure := effective_limit.find_shortfall(ledger.spent):
            raise make_exceeded_error(account, ledger, measure, effective_limit)


def build_usage(
    model: str,
    input_tokens: int,
    output_tokens: int,
    cost: float | None,
    cache: CacheUsage = NO_CACHE_USAGE,
    *,
    is_call: bool = True,
) -> RecordedUsage:
    """Return one call's usage. Pass `is_call=False` if the request was refused at no cost."""
    usage = RecordedUsage(model=model, input_tokens=input_tokens, output_tokens=output_tokens, cost=cost)
    if any(cache):
        usage = usage.replace(cache_read_tokens=cache.read_tokens, cache_write_tokens=cache.write_tokens)
    return usage if is_call else usage.replace(call_count=0)


def allocate_shares(frame: Frame, shares: Mapping[str, float]) -> None:
    """Limit each child lane of a fork, by key, to a fraction of the remaining budget. Idempotent."""
    outer_spent = [ledger.spent for _, ledger, _ in load_balances(frame, list_accounts(frame))]

    def set_share(share: float, ledger: Ledger) -> None:
        if ledger.share is None:
            ledger.share, ledger.outer_spent = share, outer_spent

    for key, share in shares.items():
        get_ledger_ref(frame, frame.group + key).update(partial(set_share, share))
