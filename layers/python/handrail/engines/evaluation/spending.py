"""The budget of one evaluation, which its concurrent cases and its judges share."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from handrail.engines.evaluation.interrupts import Aborted
from handrail.engines.evaluation.recording import SkippedRunError
from handrail.errors import InvalidInputError
from handrail.journal.kinds import RecordKind
from handrail.journal.records import Record
from handrail.runtime.budgets.ledger import Amount
from handrail.runtime.frame import Frame

BUDGET_EXHAUSTED = "over the budget"


class SpendingLimit:
    """Reserves the maximum usage of each model call, so that the total never exceeds the limits."""

    def __init__(self, max_tokens: float = math.inf, max_dollars: float | None = None) -> None:
        self.spent = Amount()
        self._limit = Amount(max_tokens, math.inf if max_dollars is None else max_dollars, math.inf)
        self._reservations: list[Amount] = []
        self._condition = threading.Condition()

    @contextmanager
    def reserve_call(self, frame: Frame, model: str, tokens: int, dollars: float | None) -> Iterator[None]:
        """Hold a reservation for the block, waiting while only other reservations prevent it."""
        if dollars is None and self._limit.dollars < math.inf:
            message = f'a dollar limit applies, but the price of "{model}" is not known. Limit tokens instead'
            raise Aborted(InvalidInputError(message))
        amount = Amount(tokens, dollars or 0, 1)
        with self._condition:
            while not self._can_cover(amount, *self._reservations):
                if not self._can_cover(amount):
                    raise Aborted(SkippedRunError(BUDGET_EXHAUSTED))
                self._condition.wait()
            self._reservations.append(amount)
        try:
            yield
        finally:
            with frame.lane.lock:
                if not (is_abandoned := frame.closed):
                    frame.lane.commit()  # so that `charge_record` sees the usage first
            with self._condition:
                if is_abandoned:  # a call that outlives its step records no usage
                    self.spent = self.spent.add(amount)
                self._reservations.remove(amount)
                self._condition.notify_all()

    def charge_record(self, record: Record) -> bool:
        """Add the usage that `record` reports, and return whether it reports any."""
        if record.kind != RecordKind.CHECKPOINT or not (usage := record.usage):
            return False
        with self._condition:
            self.spent = self.spent.add(Amount.from_usage(usage))
        return True

    def close(self) -> None:
        """Refuse every later call."""
        with self._condition:
            self._limit = Amount()
            self._condition.notify_all()

    def _can_cover(self, *amounts: Amount) -> bool:
        return not self._limit.find_shortfall(Amount(*map(sum, zip(self.spent, *amounts, strict=True))))
