"""Merges the equivalent requests of threads that work in step, such as the branches of one batch."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

# How long a request waits while no other member makes progress. After that, those are no longer waited for.
LINGER_SECONDS = 0.2


@dataclass
class _PendingRequest:
    members: list[Member] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)
    result: Future[Any] = field(default_factory=Future)


class Coalescer:
    """The state that the members of one batch share. Create every member before any submits."""

    def __init__(self) -> None:
        self.condition = threading.Condition()
        self.expected: set[Member] = set()  # those that may soon submit
        self.pending: dict[Hashable, _PendingRequest] = {}


class Member:
    """One participant of a `Coalescer`. After its `with` block, or without a coalescer, it sends alone."""

    def __init__(self, coalescer: Coalescer | None = None) -> None:
        self._coalescer = coalescer
        self._is_sending = False
        if coalescer:
            coalescer.expected.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if coalescer := self._coalescer:
            with coalescer.condition:
                self._coalescer = None
                coalescer.expected.discard(self)
                coalescer.condition.notify_all()

    def submit[T, R](self, key: Hashable, item: T, send: Callable[[list[T]], R]) -> R:
        """Return the result of one call of `send`, with the items of all members that submit `key`.

        The call starts after each of them has submitted, so a shared read is as recent as a separate one.
        """
        coalescer = self._coalescer
        if not coalescer or self._is_sending:
            return send([item])
        with coalescer.condition:
            request = coalescer.pending.setdefault(key, _PendingRequest())
            is_sender = not request.members
            request.members.append(self)
            request.items.append(item)
            coalescer.expected.discard(self)
            coalescer.condition.notify_all()
            if is_sender:
                while coalescer.expected:
                    if not coalescer.condition.wait(LINGER_SECONDS):
                        coalescer.expected.clear()
                del coalescer.pending[key]
                coalescer.expected.update(member for member in request.members if member._coalescer)
        if is_sender:
            self._is_sending = True
            try:
                request.result.set_result(send(request.items))
            except BaseException as error:
                request.result.set_exception(error)
            finally:
                self._is_sending = False
        result: R = request.result.result()
        return result
