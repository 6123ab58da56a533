"""Applies the windowed budgets around a node: finds their ledgers, and fails or queues a lane at a limit."""

from collections.abc import Callable, Sequence
from functools import wraps
from hashlib import sha256
from typing import NamedTuple

from pydantic_core import from_json, to_json

from handrail import clock
from handrail.errors import BudgetExceededError
from handrail.runtime.budgets.ledger import Amount
from handrail.runtime.budgets.limits import Limits
from handrail.runtime.budgets.shared_ledger import Balance, LedgerId, SharedLedger
from handrail.runtime.budgets.windows import compute_window_end
from handrail.runtime.deferral import Deferred
from handrail.runtime.frame import Frame
from handrail.runtime.lane import Lane
from handrail.runtime.limits.keys import compute_run_key_digest

# Queued lanes are due one after another when the window ends, in the order in which they arrived.
_TICKET_INTERVAL_SECONDS, _MAX_TICKET_DELAY_SECONDS = 0.02, 1800.0
_SMALLEST_CALL = Amount(tokens=1, dollars=1e-12, calls=1)


class QueueEntry(NamedTuple):
    run_id: str
    lane: str
    due_at: float


class SharedAccount(NamedTuple):
    """A windowed budget, for the current run's key and the current window."""

    path: str
    limit: Amount
    may_wait: bool
    ledger: SharedLedger
    lane: Lane

    def load_balance(self) -> Balance:
        return self.ledger.load_balance(self.lane)

    @property
    def description(self) -> str:
        return f'budget "{self.ledger.id.name}"'


class Shortfall(NamedTuple):
    """An account whose remainder is less than `requested`."""

    account: SharedAccount
    spent: Amount
    requested: Amount

    @property
    def measure(self) -> str | None:
        return self.account.limit.find_shortfall(self.spent.add(self.requested))

    @property
    def fits_next_window(self) -> bool:
        return not self.account.limit.find_shortfall(self.requested)

    def create_error(self) -> BudgetExceededError:
        account, ledger_id, measure = self.account, self.account.ledger.id, self.measure or ""
        limit, spent, requested = (getattr(x, measure) for x in (account.limit, self.spent, self.requested))
        resets_at = clock.to_datetime(ledger_id.window_end)
        message = (
            f"{account.description} allows {limit:,.10g} {measure} per {ledger_id.window}"
            f"{' for this key' if ledger_id.key_digest else ''}, and {spent:,.10g} are spent"
        )
        if self.requested not in (Amount(), _SMALLEST_CALL):
            message += f"; the next call could take {requested:,.10g}"
        remedy = f"Resume the run after {resets_at:%Y-%m-%d %H:%M} UTC, or raise the limit."
        return BudgetExceededError(
            f"{message}. {remedy if self.fits_next_window else 'Raise the limit and resume the run.'}",
            budget=account.path, measure=measure, limit=limit, spent=self.spent._asdict(),
            name=ledger_id.name, window=ledger_id.window, resets_at=resets_at.isoformat(),
        )  # fmt: skip


def list_shared_accounts(frame: Frame) -> list[SharedAccount]:
    """Return the accounts of the windowed budgets around the node. A repeated one has its lowest limits."""
    accounts: dict[LedgerId, SharedAccount] = {}
    for path, limits in frame.node.budgets:
        if limits.window:
            account = _build_account(frame, path, limits)
            if outer := accounts.get(account.ledger.id):
                account = account._replace(limit=Amount(*map(min, outer.limit, account.limit, strict=True)))
            accounts[account.ledger.id] = account
    return list(accounts.values())


def enforce_shortfalls(frame: Frame, shortfalls: Sequence[Shortfall], *, may_defer: bool = True) -> None:
    """Raise Deferred if every exhausted account allows waiting, and BudgetExceededError if one does not."""
    exhausted = [shortfall for shortfall in shortfalls if shortfall.measure]
    for shortfall in exhausted:
        if not (
            may_defer
            and frame.lane.store.enforces_limits
            and shortfall.account.may_wait
            and shortfall.fits_next_window
        ):
            raise shortfall.create_error()
    if exhausted:
        account = max((shortfall.account for shortfall in exhausted), key=lambda a: a.ledger.id.window_end)
        raise Deferred(_enqueue_lane(frame, account.ledger), account.description)


def require_step_budget[R](action: Callable[[Frame], R]) -> Callable[[Frame], R]:
    """Make a step fail or wait before it starts, if nothing remains of its own windowed budget."""

    @wraps(action)
    def run_within_budget(frame: Frame) -> R:
        shortfalls = [
            Shortfall(account, account.load_balance().spent, _SMALLEST_CALL)
            for account in list_shared_accounts(frame)
            if account.path == frame.node.path and _may_exceed(account, _SMALLEST_CALL)
        ]
        enforce_shortfalls(frame, shortfalls)
        return action(frame)

    return run_within_budget


def check_overspending(frame: Frame, accounts: Sequence[SharedAccount]) -> None:
    """Raise BudgetExceededError if usage that was reported after the fact has exceeded an account."""
    shortfalls = [
        Shortfall(account, account.load_balance().spent, Amount())
        for account in accounts
        # The result is paid for, and `require_step_budget` defers the step's next execution.
        if not (account.may_wait and account.path == frame.node.path) and _may_exceed(account, Amount())
    ]
    enforce_shortfalls(frame, shortfalls, may_defer=False)


def _may_exceed(account: SharedAccount, amount: Amount) -> bool:
    """Test the allocation's upper bound, which is one read instead of one for each shard."""
    return bool(account.limit.find_shortfall(account.ledger.load_allocation().total.add(amount)))


def _build_account(frame: Frame, path: str, limits: Limits) -> SharedAccount:
    assert limits.window
    name = limits.name or f"{frame.plan.name}/{path}".removesuffix("/")
    key_digest = compute_run_key_digest(frame, limits.key, f'budget "{name}"')
    ledger_id = LedgerId(name, limits.window, key_digest, compute_window_end(limits.window, clock.now()))
    return SharedAccount(
        path, limits.amount, limits.wait, SharedLedger(frame.lane.store, ledger_id), frame.lane
    )


def _enqueue_lane(frame: Frame, ledger: SharedLedger) -> float:
    """Add the lane to the queue for the next window, unless it is there, and return when it is due."""
    lane = frame.lane

    def add_entry(data: bytes | None) -> bytes:
        if data:
            return data
        delay = min(ledger.take_ticket() * _TICKET_INTERVAL_SECONDS, _MAX_TICKET_DELAY_SECONDS)
        return to_json(QueueEntry(lane.run_id, lane.name, round(ledger.id.window_end + delay, 3)))

    key = sha256(repr((lane.run_id, lane.name)).encode()).hexdigest()[:24]
    return QueueEntry(
        *from_json(lane.store.update_document(ledger.queue_namespace, key, add_entry) or b"")
    ).due_at
