"""Wraps each engine with a fault injector that fails one selected request."""

import itertools
import threading
from contextlib import contextmanager
from json import loads

from botocore.exceptions import ClientError
from moto.dynamodb.models import dynamodb_backends
from moto.stepfunctions.parser.models import stepfunctions_parser_backends

from handrail import LocalEngine
from handrail.aws_clients import get_client, get_session
from handrail.errors import StoreError
from handrail.stores.dynamodb import index
from handrail.testing import aws_moto, skip_time
from handrail.testing.aws_lambda import Killed
from handrail.testing.aws_template import ACCOUNT
from tests.chaos import execution_log

CRASHES = ("crash before", "crash after")
ERRORS = ("refused", "reply lost")  # the request raises: without effect, or having taken effect
RESENT = "resent"  # the SDK resends a write that took effect

_WRITES = {
    "PutItem", "UpdateItem", "DeleteItem", "PutObject", "PutEvents", "Publish", "StartExecution",
    "SendTaskSuccess", "Invoke",
}  # fmt: skip


class FaultInjector:
    """Counts the writes, and for "refused" the reads too. With no `request_index` it only counts."""

    def __init__(self, fault, request_index=None, on_injection=lambda: None):
        self.fault, self.request_index, self.on_injection = fault, request_index, on_injection
        self.count, self.injected_request, self._lock = 0, None, threading.Lock()

    def should_inject(self, faults, request, *, write=True):
        if self.fault not in faults or not (write or self.fault == "refused"):
            return False
        with self._lock:
            self.count += 1
            if self.count - 1 != self.request_index:
                return False
        self.injected_request = f"{request!s:.400}"
        self.on_injection()
        return True


class LocalHarness:
    """A crash leaves the engine's threads with no store and no steps, and a new engine opens the file."""

    def __init__(self, directory, workflow, monkeypatch):
        self.directory, self.workflow, self.files = directory, workflow, itertools.count()
        record_execution = execution_log.record_execution

        def record_unless_dead(action):
            execution_log.CURRENT_LANE.get().store.check_alive()
            record_execution(action)

        monkeypatch.setattr(execution_log, "record_execution", record_unless_dead)

    @contextmanager
    def open_trial(self, injector):
        self.injector, self.path, self.opened = injector, self.directory / f"{next(self.files)}.db", []
        self.restart()
        try:
            yield
        finally:
            for store in self.opened:
                store.close()
            for file in self.directory.glob(f"{self.path.name}*"):
                file.unlink()

    def restart(self):
        self.engine = LocalEngine(self.path, [self.workflow])
        store, injector, dead = self.engine.store, self.injector, threading.Event()
        database = store._database
        write, query = database.write_items, database.query
        database._writer.execute("PRAGMA synchronous=OFF")  # the machine itself stays up

        def check_alive():
            if dead.is_set():
                raise Killed

        def inject_fault(faults, request, write=True):
            check_alive()
            if injector.should_inject(faults, request, write=write):
                if injector.fault in ERRORS:
                    raise StoreError("disk I/O error")
                dead.set()
                raise Killed

        def write_with_faults(writer, items):
            inject_fault(("crash before", "refused"), "write")
            result = write(writer, items)
            inject_fault(("crash after", "reply lost"), "write")
            return result

        def query_with_faults(sql, parameters=()):
            inject_fault(("refused",), sql, write=False)
            return query(sql, parameters)

        database.write_items, database.query, store.check_alive = (
            write_with_faults,
            query_with_faults,
            check_alive,
        )
        self.opened.append(store)

    def wait_for_stop(self, run_id):
        """Do nothing: local operations return only when the run has stopped."""

    def list_published_events(self):
        return set()


class AwsHarness:
    def __init__(self, engine, workflow, monkeypatch):
        for shards in ("SHARDS", "DUE_SHARDS"):  # moto would spend most of the time on empty ones
            monkeypatch.setattr(index, shards, 1)
        self.engine, self.workflow, self.injector = engine, workflow, FaultInjector(None)
        engine.deploy(workflow)
        engine.releases.retain(engine.releases.get_current(workflow.name))
        engine.lambdas.before.append(self._inject_before)
        engine.lambdas.after.append(self._inject_after)
        engine.lambdas.retry_speed = 1000

    @contextmanager
    def open_trial(self, injector):
        self.injector = injector
        try:
            yield
        finally:
            self.injector = FaultInjector(None)
            self._clear_backends()

    def restart(self):
        """Do nothing: every Lambda invocation starts with no state."""

    def wait_for_stop(self, run_id):
        self.engine.wait(run_id)

    def list_published_events(self):
        """Return the published events, except those that a later state of the run can make obsolete."""
        calls = [call for call in self.engine.lambdas.calls if call.operation == "PutEvents"]
        return {
            (entry["DetailType"], loads(entry["Detail"]).get("to"))
            for call in calls
            for entry in call.parameters["Entries"]
            if entry["DetailType"] in ("Run started", "Run completed", "Run cancelled", "State changed")
        }

    def _should_inject(self, faults, call):
        write = call.operation in _WRITES
        is_handler_call = call.caller or (
            write and call.operation != "Invoke"
        )  # other callers are the test and the emulator
        return is_handler_call and self.injector.should_inject(faults, call, write=write)

    def _inject_before(self, call):
        if self._should_inject(("crash before",), call):
            raise Killed
        if self._should_inject(("refused",), call):
            raise ClientError({"Error": {"Code": "ThrottlingException"}}, call.operation)
        if call.operation != "Invoke" and self._should_inject((RESENT,), call):
            client = get_client(call.service)
            names = {api: method for method, api in client.meta.method_to_api_mapping.items()}
            getattr(client, names[call.operation])(**call.parameters)

    def _inject_after(self, call):
        if self._should_inject(("crash after",), call):
            raise Killed
        if self._should_inject(("reply lost",), call):
            raise ClientError({"Error": {"Code": "RequestTimeout"}}, call.operation)

    def _clear_backends(self):
        """Moto reads a whole table for each query, so earlier trials would slow the later ones."""
        lambdas, region = self.engine.lambdas, get_session().region_name
        for token in list(lambdas.tokens.values()):
            self.engine.executions.send(token, {"at": "Stopped"})
        for table in dynamodb_backends[ACCOUNT][region].tables.values():
            for key in [key for key in table.items if key.value not in ("#releases", "#states")]:
                del table.items[key]
        for machine in stepfunctions_parser_backends[ACCOUNT][region].state_machines:
            machine.executions[:] = filter(aws_moto.is_running, machine.executions)
        lambdas.calls.clear()
        lambdas.invocations.clear()


def expire_lease():
    skip_time(1000)
