"""Handles an error in a coordinator's step with a retry, an alternative flow or a human decision."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from handrail.errors import BranchFailedError, HandrailError, NeedsHumanError
from handrail.runtime import lifecycle, transitions
from handrail.runtime.frame import Frame
from handrail.runtime.plan import Outcome, StepNode
from handrail.serialization.contracts import get_contract

_MAX_RETRIES = 3


class TransientError(HandrailError):
    """A temporary failure. The step is retried if its goal allows the "retry" protocol."""


class BusinessError(HandrailError):
    """A permanent domain failure, such as a sold-out train. It triggers the "alternative" protocol."""


class DecisionError(NeedsHumanError):
    """Requests that a human choose the step's result, by an option's name or with another value.

    Args:
        message: The question for the human.
        options: The candidate results by name.
    """

    def __init__(self, message: str, options: Mapping[str, Any]) -> None:
        dumped = {name: get_contract(Any).dump(option) for name, option in options.items()}
        super().__init__(message, options=dumped, comparison=_compare_options(dumped))


_TRANSIENT_ERRORS = (TransientError, ConnectionError, TimeoutError)


def cheapest[T](options: Mapping[str, T], cost: Callable[[T], float | Decimal], *, margin: float = 0.05) -> T:
    """Select the option with the lowest cost.

    Args:
        options: The candidates by name.
        cost: Returns the cost of a candidate.
        margin: The fraction of the lowest cost within which candidates tie.

    Returns:
        The cheapest candidate.

    Raises:
        BusinessError: `options` is empty.
        DecisionError: Several candidates tie.
    """
    if not options:
        raise BusinessError("there is no option to choose from")
    costs = {name: Decimal(str(cost(option))) for name, option in options.items()}
    min_cost = min(costs.values())
    near_ties = [name for name in options if costs[name] - min_cost <= abs(min_cost) * Decimal(str(margin))]
    if len(near_ties) > 1:
        message = (
            f"{' and '.join(near_ties)} are within {margin * 100:g}% of each other; choose one by its name"
        )
        raise DecisionError(message, {name: options[name] for name in near_ties})
    return options[near_ties[0]]


def apply_error_policies(
    node: StepNode, domain: str, get_protocols: Callable[[Frame], list[str]], alternative_kind: str | None
) -> None:
    """Wrap the action of `node` to apply its goal's protocols, which are known only at run time.

    An error is classified where it is raised, so an unhandled one fails the run at that step, and a resume
    repeats no earlier step. `alternative_kind` is the error kind that routes to the alternative flow.
    """
    action, supply = node.action, node.supply
    adds_retries = not node.policy.retries and not node.policy.once
    if adds_retries:
        # A timeout is raised by the worker, outside the step, so `run_with_policies` never sees it.
        node.policy = replace(
            node.policy,
            retries=_MAX_RETRIES,
            retry_on=_TRANSIENT_ERRORS,
            retry_if=lambda frame: "retry" in get_protocols(frame),
        )

    def run_with_policies(frame: Frame) -> Outcome:
        try:
            return action(frame)
        except Exception as error:
            failure = transitions.build_failure(node, error)
            if adds_retries and isinstance(error, _TRANSIENT_ERRORS):
                protocol = "retry"
            elif isinstance(error, DecisionError):
                protocol = "human"
            elif alternative_kind and BusinessError.__name__ in failure.kinds:
                protocol = "alternative"
            else:
                raise
            if protocol not in get_protocols(frame):
                message = f'{failure.message} (the goal for "{domain}" does not allow "{protocol}")'
                raise BranchFailedError(replace(failure, message=message)) from error
            if alternative_kind and protocol == "alternative":
                raise BranchFailedError(replace(failure, kinds=[*failure.kinds, alternative_kind])) from error
            raise

    def supply_option(frame: Frame, value: Any) -> Outcome:
        assert supply
        failure = lifecycle.get_lane_failure(frame.lane)
        options = failure.details["options"] if failure and DecisionError.__name__ in failure.kinds else {}
        return supply(frame, options.get(value, value) if isinstance(value, str) else value)

    node.action, node.supply = run_with_policies, supply_option if supply else None


def _compare_options(options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each option's value for each field on which `options` differ."""
    records = {
        name: option if isinstance(option, dict) else {"value": option} for name, option in options.items()
    }
    fields = dict.fromkeys(field for record in records.values() for field in record)
    rows = {field: {name: record.get(field) for name, record in records.items()} for field in fields}
    return {
        field: row for field, row in rows.items() if any(a != next(iter(row.values())) for a in row.values())
    }
