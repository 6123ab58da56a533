"""Declares budgets, and applies them to a scope."""

import math
from dataclasses import dataclass, replace
from datetime import timedelta
from decimal import Decimal
from typing import Any

from handrail.definition.flow import Flow, FlowLike, as_flow
from handrail.definition.scope import OpenEdges, Scope
from handrail.errors import DefinitionError, Problem
from handrail.runtime.budgets.limits import SHARE, Limits
from handrail.runtime.budgets.windows import WINDOWS
from handrail.source_locations import find_defining_frame, format_source_location


@dataclass(frozen=True, kw_only=True)
class Budget(Limits):
    """Hard limits on a workflow or a part of one. A nested budget also draws on those around it.

    Args:
        tokens: The maximum of input plus output tokens.
        dollars: The maximum cost of model calls.
        calls: The maximum number of model calls.
        seconds: The maximum working time.
        prices: Dollars per million input and output tokens by model name, overriding list prices. The prices
            of cache reads and cache writes may follow the two.
        window: "hour", "day" or "month". All runs then share the limits, which renew on that UTC boundary.
        key: A function of the run's input. Each of its values, such as a tenant, has the limits to itself.
        name: Windowed budgets with the same name and window share their spending. By default, the name of
            the workflow and the path at which the budget is declared.
        wait: If True, a run that meets a windowed budget waits for the next window instead of failing.

    Raises:
        DefinitionError: No limit is set, a limit or price is negative or not finite, or an option does not
            apply to `window`.
    """

    def __post_init__(self) -> None:
        seconds = self.seconds.total_seconds() if isinstance(self.seconds, timedelta) else self.seconds
        limits = {"tokens": self.tokens, "dollars": self.dollars, "calls": self.calls, "seconds": seconds}
        problems = [
            f"a Budget's {name} must be a finite number of zero or more, not {limit!r}."
            for name, limit in limits.items()
            if limit is not None and not _is_valid_amount(limit)
        ]
        problems += [
            f'the price of "{name}" must be a pair: dollars per million input and output tokens. '
            "The prices of cache reads and cache writes may follow them."
            for name, price in self.prices.items()
            if not (
                isinstance(price, tuple | list) and len(price) in (2, 4) and all(map(_is_valid_amount, price))
            )
        ]
        if all(limit is None for limit in limits.values()):
            problems.append("this Budget limits nothing. Give it tokens, dollars, calls or seconds.")
        if problems := problems + self._find_window_problems():
            frame = find_defining_frame().f_back  # past the generated __init__
            source = format_source_location(frame.f_code.co_filename, frame.f_lineno) if frame else "Budget"
            raise DefinitionError(Problem(source, problem) for problem in problems)

    def _find_window_problems(self) -> list[str]:
        if self.window is None:
            return [
                f'a Budget\'s {option}= applies across runs, so it needs a window, such as window="day".'
                for option in ("key", "name", "wait")
                if getattr(self, option) not in (None, False)
            ]
        problems = []
        if self.window not in WINDOWS:
            problems.append(f'a Budget\'s window must be "hour", "day" or "month", not {self.window!r:.40}.')
        if self.seconds is not None:
            problems.append("a Budget with a window cannot limit seconds. Use a second Budget for that.")
        if self.key is not None and not callable(self.key):
            problems.append(f"a Budget's key must be a function of the run's input, not {self.key!r:.40}.")
        if self.name is not None and not (isinstance(self.name, str) and 0 < len(self.name) <= 200):
            problems.append(f"a Budget's name must be a str of 1 to 200 characters, not {self.name!r:.40}.")
        return problems

    def around(self, flow: FlowLike, *, name: str = "budget") -> Flow:
        """Apply this budget to each execution of a flow.

        Args:
            flow: The flow or function to limit.
            name: The segment that the budget adds to node paths.

        Returns:
            The limited flow.

        Raises:
            DefinitionError: `flow` is neither a flow nor a function.
        """
        return _BudgetedFlow(self, as_flow(flow), name)


class _BudgetedFlow(Flow):
    def __init__(self, budget: Budget, flow: Flow, name: str) -> None:
        super().__init__()
        self.budget, self.flow, self.name = budget, flow, name

    @property
    def input_type(self) -> Any:
        return self.flow.input_type

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        return self.flow.lower(apply_budget(scope.enter(self.name), self.budget), entry)


def apply_budget(scope: Scope, budget: Limits | None) -> Scope:
    """Return `scope`, a result of `Scope.enter`, with `budget` added."""
    if budget is not None and not isinstance(budget, Limits):
        message = f"budget= takes a Budget, such as Budget(tokens=20_000), and not {budget!r:.40}."
        raise DefinitionError([Problem(scope.path, message)])
    return replace(scope, budgets=(*scope.budgets, (scope.path, budget))) if budget else scope


def apply_budget_share(scope: Scope) -> Scope:
    """Return `scope`, a result of `Scope.enter_child`, limited to each child lane's budget share."""
    return apply_budget(scope, SHARE)


def _is_valid_amount(value: object) -> bool:
    return isinstance(value, int | float | Decimal) and 0 <= float(value) < math.inf
