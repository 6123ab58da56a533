"""Finds the waits inside a fork's branches, to compare them with the fork's deadline."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from handrail.runtime.plan import Fork, Node, Wait


class WaitDuration(NamedTuple):
    """The path of a wait, and its maximum duration by its definition."""

    path: str
    seconds: float


def iterate_waits(nodes: Mapping[str, Node], entry: str | None) -> Iterator[WaitDuration]:
    """Yield the waits of a lane that starts at `entry`. A nested fork's timeout caps the waits inside it."""
    pending, visited = [entry], set[str]()
    while pending:
        if (path := pending.pop()) is None or path in visited:
            continue
        visited.add(path)
        node = nodes[path]
        if isinstance(node, Wait):
            yield WaitDuration(path, node.max_seconds)
        if isinstance(node, Fork):
            for branch_entry in node.entries.values():
                for wait in iterate_waits(nodes, branch_entry):
                    yield wait._replace(seconds=min(wait.seconds, node.timeout or math.inf))
        pending += [
            target for _, target in (Node.list_edges(node) if isinstance(node, Fork) else node.list_edges())
        ]


def describe_longer_wait(nodes: Mapping[str, Node], entry: str | None, timeout: float) -> str | None:
    """Describe the longest wait from `entry` on, if it can outlast `timeout` seconds."""
    max_wait = max(iterate_waits(nodes, entry), key=lambda wait: wait.seconds, default=None)
    if max_wait is None or max_wait.seconds <= timeout:
        return None
    duration = "has no deadline" if max_wait.seconds == math.inf else f"can last {max_wait.seconds:.10g} s"
    return f'a timeout of {timeout:.10g} s, but the wait "{max_wait.path}" inside it {duration}'
