"""The limits that a budget declares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from handrail.clock import Duration
from handrail.runtime.budgets.ledger import Amount
from handrail.runtime.budgets.windows import Window
from handrail.runtime.limits.keys import KeyFunction

# By model name: dollars per million (input, output) or (input, output, cache read, cache write) tokens.
Prices = Mapping[str, tuple[float, float] | tuple[float, float, float, float]]


@dataclass(frozen=True, kw_only=True)
class Limits:
    tokens: int | None = None
    dollars: float | None = None
    calls: int | None = None
    seconds: Duration | None = None
    prices: Prices = field(default_factory=dict, hash=False)
    window: Window | None = None
    key: KeyFunction | None = None
    name: str | None = None
    wait: bool = False

    @cached_property
    def amount(self) -> Amount:
        dollars = None if self.dollars is None else float(self.dollars)
        return Amount(*(math.inf if limit is None else limit for limit in (self.tokens, dollars, self.calls)))


SHARE = Limits()  # a placeholder for the share that `allocate_shares` gives a child lane
