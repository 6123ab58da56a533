"""Declares rate and concurrency limits that hold across runs."""

from collections.abc import Sequence
from datetime import timedelta

from handrail import clock
from handrail.clock import Duration
from handrail.errors import DefinitionError, Problem
from handrail.runtime.limits.keys import KeyFunction
from handrail.runtime.limits.semaphore import MAX_PERMITS
from handrail.runtime.limits.specs import LimitSpec
from handrail.source_locations import locate_definition

_MAX_NAME_LENGTH = 100


class RateLimit(LimitSpec):
    """Allows at most `requests`, or `tokens`, in any `per` seconds. A caller above the limit waits.

    Args:
        name: Identifies the limit in every run and workflow of a store.
        requests: The number of attempts at a step, or of requests to a model.
        tokens: The number of input plus output tokens of model calls, instead of `requests`.
        per: The length of the sliding window.
        key: A function of the run's input. Each of its values has a limit of its own.

    Raises:
        DefinitionError: An argument is invalid, or not exactly one of `requests` and `tokens` is given.
    """

    def __init__(
        self,
        name: str,
        requests: int | None = None,
        *,
        tokens: int | None = None,
        per: Duration = 1,
        key: KeyFunction | None = None,
    ) -> None:
        parameter, limit = ("requests", requests) if tokens is None else ("tokens", tokens)
        problems = []
        if (requests is None) == (tokens is None):
            problems.append("needs either requests or tokens. To limit both, use two limits.")
        elif not _is_positive_int(limit):
            problems.append(f"needs {parameter} to be an int of at least 1, got {limit!r:.40}.")
        if not (isinstance(per, int | float | timedelta) and clock.is_valid_timeout(clock.to_seconds(per))):
            problems.append(f"needs per to be a positive number of seconds or a timedelta, got {per!r:.40}.")
        _check_arguments("RateLimit", name, key, problems)
        super().__init__(
            name, "requests" if tokens is None else "tokens", limit or 0, clock.to_seconds(per), key
        )


class ConcurrencyLimit(LimitSpec):
    """Allows at most `limit` attempts at a step, or requests to a model, at once. Further callers wait.

    Args:
        name: Identifies the limit in every run and workflow of a store.
        limit: The number of permits, from 1 to 500.
        key: A function of the run's input. Each of its values has a limit of its own.

    Raises:
        DefinitionError: An argument is invalid.
    """

    def __init__(self, name: str, limit: int, *, key: KeyFunction | None = None) -> None:
        is_valid = _is_positive_int(limit) and limit <= MAX_PERMITS
        problems = (
            [] if is_valid else [f"needs limit to be an int from 1 to {MAX_PERMITS}, got {limit!r:.40}."]
        )
        _check_arguments("ConcurrencyLimit", name, key, problems)
        super().__init__(name, "concurrency", limit, None, key)


def find_limit_problems(limits: object, *, allows_tokens: bool) -> list[str]:
    """Return what is wrong with the value of a `limits=` option."""
    if not isinstance(limits, Sequence) or not all(isinstance(limit, LimitSpec) for limit in limits):
        return [f"needs limits to be a list of RateLimit and ConcurrencyLimit objects, got {limits!r:.80}."]
    return [
        f'has the token limit "{limit.name}", but only model calls count tokens. Give it to an Agent.'
        for limit in limits
        if limit.kind == "tokens" and not allows_tokens
    ]


def _is_positive_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def _check_arguments(class_name: str, name: object, key: object, problems: list[str]) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        problems.append(
            f"needs a name of 1 to {_MAX_NAME_LENGTH} printable characters as its first argument."
        )
    if key is not None and not callable(key):
        problems.append(f"needs key to be a function of the run's input, got {key!r:.40}.")
    if problems:
        source = locate_definition()
        raise DefinitionError(Problem(source, f"{class_name} {name!r:.40} {problem}") for problem in problems)
