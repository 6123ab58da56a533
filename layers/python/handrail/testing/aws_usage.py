"""Counts what AWS would bill for the calls made on moto, by each service's published rules."""

import json
import time
from collections import Counter, defaultdict
from typing import Any, Self

from moto.dynamodb.models import dynamodb_backends

from handrail import clock
from handrail.aws_clients import get_session
from handrail.engines.prices import Usage, count_read_units, count_write_units
from handrail.runtime.plan import Profile
from handrail.schedulers.aws import sweeper
from handrail.schedulers.aws.fan_out.admission import BATCH_EVENT, BRANCH_EVENT
from handrail.testing import aws_moto
from handrail.testing.aws import MotoEngine
from handrail.testing.aws_lambda import Call
from handrail.testing.aws_template import ACCOUNT

Item = dict[str, dict[str, Any]]

_COUNTER_BY_OPERATION = {"PutObject": "s3_writes", "GetObject": "s3_reads", "Publish": "notifications"}


class Meter:
    """Meters the calls made inside its `with` block. Every run must end before the block does.

    Only handlers' calls count, unless `everyone` is set.
    """

    def __init__(self, engine: MotoEngine, *, everyone: bool = False) -> None:
        self.engine, self.everyone = engine, everyone
        self._counted: list[tuple[Call, Usage]] = []
        self._sweeper_request_count = 0
        self._items: dict[str, Item] = {}
        self._invocations, self._executions = len(engine.lambdas.invocations), aws_moto.list_executions()

    def __enter__(self) -> Self:
        self.engine.lambdas.after.append(self._count)
        return self

    def __exit__(self, *exception: object) -> None:
        while self.engine.lambdas.async_events or any(map(aws_moto.is_running, self._list_new_executions())):
            time.sleep(0.01)
        self.engine.lambdas.after.remove(self._count)

    @property
    def requests(self) -> int:
        return len(self._counted)

    def skip_time(self, seconds: float, run_id: str) -> None:
        """Advance the clock, and count the sweeper's visit to the run if that is then overdue.

        The sweeper's invocation and its search for overdue runs are a fixed cost, and are not counted.
        """
        clock.skip(seconds)
        everyone, self.everyone = self.everyone, False
        rows = [row for row in self.engine.store.list_due(clock.now()) if row.run_id == run_id]
        self.everyone, earlier_count = True, self.requests
        for row in rows:
            sweeper.visit_overdue_lane(self.engine.services, row)
        self.everyone = everyone
        self._sweeper_request_count += self.requests - earlier_count

    def compute_usage(self, logged: str = "") -> Usage:
        """Total the usage. `logged` is the handlers' output. Durations are estimated from request counts."""
        usage = Usage()
        for _, counts in self._counted:
            usage.add(counts)
        usage.log(logged.splitlines())
        usage.compute(Profile.memory, self._sweeper_request_count)
        requests = Counter(call.caller for call, _ in self._counted)
        seconds: dict[str, float] = defaultdict(float)
        for invocation in self.engine.lambdas.invocations[self._invocations :]:
            usage.invoke()
            duration = usage.compute(invocation.function.memory, requests[invocation])
            seconds[invocation.event.get("execution")] += duration
        for execution in self._list_new_executions():
            events = execution.to_history_output()["events"]
            states = sum(str(event["type"]).endswith("StateEntered") for event in events)
            usage.execute(
                aws_moto.get_machine_type(execution) == "EXPRESS", states, seconds[execution.exec_arn]
            )
        return usage

    def _list_new_executions(self) -> list[Any]:
        return [execution for execution in aws_moto.list_executions() if execution not in self._executions]

    def _count(self, call: Call) -> None:
        if not (call.caller or self.everyone):
            return
        counts, parameters = Usage(), call.parameters
        if call.service == "dynamodb":
            self._count_dynamodb_units(call, counts)
        elif call.operation == "PutEvents":
            counts["events"] = len(parameters["Entries"])
            # Sending, receiving and deleting, without batching.
            counts["queue_requests"] = 3 * sum(
                e["DetailType"] in (BRANCH_EVENT, BATCH_EVENT) for e in parameters["Entries"]
            )
        elif call.operation == "SendMessage":
            counts["queue_requests"] = 3
        elif call.operation in _COUNTER_BY_OPERATION:
            counts[_COUNTER_BY_OPERATION[call.operation]] = 1
        self._counted.append((call, counts))

    def _count_dynamodb_units(self, call: Call, counts: Usage) -> None:
        parameters, reply = call.parameters, call.reply
        if call.operation in ("GetItem", "Query"):
            size = sum(map(_compute_item_size, reply.get("Items") or [reply.get("Item", {})]))
            counts["read_units"] = count_read_units(size) * (1 if parameters.get("ConsistentRead") else 0.5)
        elif call.operation in ("PutItem", "UpdateItem", "DeleteItem"):
            counts["write_units"] = self._count_write_units(
                parameters["TableName"], parameters.get("Key") or parameters["Item"]
            )
        else:
            raise NotImplementedError(f"{call.operation} is not metered")

    def _count_write_units(self, name: str, item_key: Item) -> int:
        """Count write units: the larger of the old and new item, plus each changed index entry."""
        table = dynamodb_backends[ACCOUNT][get_session().region_name].get_table(name)
        key = {attribute: item_key[attribute] for attribute in table.table_key_attrs}
        stored = dynamodb_backends[ACCOUNT][get_session().region_name].get_item(name, key)
        item_id = json.dumps([name, key], default=repr)
        before, after = self._items.get(item_id, {}), stored.to_json()["Attributes"] if stored else {}
        self._items[item_id] = after
        units = count_write_units(max(_compute_item_size(before), _compute_item_size(after)))
        for index in table.global_indexes:
            keys = [part["AttributeName"] for part in index.schema]
            names = [*keys, *key, *index.projection.get("NonKeyAttributes", [])]
            old, new = (
                {n: item[n] for n in names if n in item} if item.keys() >= set(keys) else {}
                for item in (before, after)
            )
            key_changed = any(old.get(attribute) != new.get(attribute) for attribute in keys)
            entries = [old, new] if key_changed else [new] if old != new else []
            units += sum(count_write_units(_compute_item_size(entry)) for entry in entries if entry)
        return units


def _compute_item_size(item: Item) -> int:
    return sum(
        len(name.encode()) + _compute_value_size(*next(iter(value.items()))) for name, value in item.items()
    )


def _compute_value_size(kind: str, value: Any) -> int:
    if kind == "N":
        return len(str(value)) // 2 + 1
    if kind == "NS":
        return sum(_compute_value_size("N", member) for member in value)
    if kind == "B" and isinstance(value, str):  # moto keeps it in Base64
        return len(value.rstrip("=")) * 3 // 4
    return len(value.encode() if isinstance(value, str) else value) if kind in ("S", "B") else 1
