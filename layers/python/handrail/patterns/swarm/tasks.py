"""Converts the output of a swarm's `split` to tasks, and assigns them to agents."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from handrail.errors import ContractError, LimitExceededError
from handrail.journal.records import Record
from handrail.patterns.swarm.registry import SwarmAgent
from handrail.runtime.plan import MAX_BRANCHES
from handrail.serialization import codec
from handrail.serialization.contracts import Payload
from handrail.serialization.masking import MASK
from handrail.stores.base import Store

_INVALID_KEY_CHARACTERS = re.compile(r"[^\w.+=-]")
_MAX_KEY_LENGTH = 60


class Task(NamedTuple):
    key: str  # the name of its lane
    partition: str
    value: Any  # the partition field's value, which agents are matched against
    input: Payload


def parse_tasks(
    payload: Payload, partition_key: str | None, *, has_format_1_keys: bool = False
) -> list[Task]:
    """Parse tasks from the serialized form, so that sensitive fields stay tagged and no validator runs.

    A lane's name cannot be erased, so a key is the field's name and the task's index, as in "region#0".
    Format 1 used the field's value, and `has_format_1_keys` does too, to continue such lanes.
    """
    stored = from_json(payload.data)
    if isinstance(stored, dict):
        stored = stored.get("$tuple")
    if not isinstance(stored, list):
        raise ContractError("a swarm's split must return a list")
    if len(stored) > MAX_BRANCHES:
        raise LimitExceededError(f"{len(stored):,} branches in one fan-out; the limit is {MAX_BRANCHES:,}")
    if partition_key is None:
        return [
            Task(str(index), str(index), None, Payload(to_json(task))) for index, task in enumerate(stored)
        ]
    tasks, seen = [], Counter[str]()
    for index, task in enumerate(stored):
        if not isinstance(task, dict) or partition_key not in task:
            raise ContractError(f'task {index} has no field "{partition_key}" to partition by')
        field = to_json(task[partition_key])
        value = codec.decode(field)
        partition = str(value) if codec.decode(field, lambda _: MASK) == value else str(index)
        if has_format_1_keys:
            key = _sanitize_key(partition)
            seen[key] += 1
            key = key if seen[key] == 1 else f"{key}#{seen[key]}"
        else:
            key = f"{_sanitize_key(partition_key)}#{index}"
        tasks.append(Task(key, partition, value, Payload(to_json(task))))
    return tasks


def is_format_1_key(key: str, partition_key: str) -> bool:
    """Return whether the branch key `key` was made from a partition's value."""
    return not key.startswith(f"{_sanitize_key(partition_key)}#")


def is_named_by_partition(first: Record) -> bool:
    """Return whether `first` opens a swarm's branch that format 1 named by its partition's value."""
    origin = first.origin
    if not (group := origin.group or "").endswith("/gather:"):
        return False
    key = first.lane.removeprefix(group)
    if first.fields.format_version == 1:
        return key != str(origin.index)
    return not key.isdigit() and "#" not in key  # a backfill of such a branch keeps its name


def find_partition(store: Store, first: Record) -> str | None:
    """Return the partition of the lane whose first record is `first`, unless it is erased or sensitive."""
    field_name, separator, _ = first.lane.rpartition(":")[2].partition("#")
    if not separator or not (payload := store.get_payload(first)):
        return None
    task = from_json(payload)
    for name, stored in task.items() if isinstance(task, dict) else ():
        if _sanitize_key(name) == field_name:
            value = codec.decode(field := to_json(stored), lambda _: MASK)
            return str(value) if value == codec.decode(field) else None
    return None


def _sanitize_key(text: str) -> str:
    return _INVALID_KEY_CHARACTERS.sub("_", text)[:_MAX_KEY_LENGTH]


def list_task_aliases(partition_key: str | None, key: str, task: Payload) -> list[str]:
    """Return the values of `at` that address a task's branch: its partition's value, or else its index."""
    if partition_key is None:
        return [key]
    return [str(codec.decode(to_json(from_json(task.data)[partition_key])))]


class Roster:
    """Distributes tasks among matching agents, in proportion to their `max_concurrent`."""

    def __init__(self, agents: Sequence[SwarmAgent], partition_key: str | None) -> None:
        self.agents, self.partition_key = agents, partition_key
        self._task_counts = Counter[str]()

    def assign(
        self, task: Task, *, keep: str | None = None, avoid: Iterable[str] = (), allow_external: bool = True
    ) -> SwarmAgent | None:
        key = self.partition_key
        eligible = [
            agent
            for agent in self.agents
            if (key is None or agent.can_serve(key, task.value)) and keep in (None, agent.name)
            if allow_external or not agent.external
        ]
        if not eligible:
            return None
        chosen = min(
            eligible,
            key=lambda agent: (
                agent.name in avoid,
                (self._task_counts[agent.name] + 1) / agent.max_concurrent,
            ),
        )
        self._task_counts[chosen.name] += 1
        return chosen
