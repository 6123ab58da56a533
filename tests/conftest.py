import gc
import ipaddress
import math
import os
import socket
import threading
import time
from pathlib import Path
from queue import Empty, SimpleQueue

import pytest

pytest_plugins = [
    "handrail.testing.plugin",
    "tests.support.browser",
    "tests.support.cli",
    "tests.support.embedding_fixtures",
    "tests.support.model_server",
    "tests.support.providers.server",
    "tests.support.stock_fixture",
]

os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    CDK_DISABLE_CLI_TELEMETRY="true",
)
for name in ("HANDRAIL_MODEL", "HANDRAIL_EMBEDDER", "HANDRAIL_STORE", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)


def pytest_configure():
    """A loaded machine can exceed the default `guard_timeout`. The tests of that timeout pass their own."""
    from handrail import StateMachine

    StateMachine.__init__.__kwdefaults__["guard_timeout"] = 30


def pytest_collection_finish():
    """Keep the garbage collector from traversing the imported modules and the collected tests repeatedly."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _restrict_to_loopback(monkeypatch):
    connect = socket.socket.connect

    def connect_to_loopback(sock, address):
        if sock.family != socket.AF_UNIX and address[0] != "localhost":
            assert ipaddress.ip_address(address[0]).is_loopback, f"a test tried to reach {address}"
        return connect(sock, address)

    monkeypatch.setattr(socket.socket, "connect", connect_to_loopback)


@pytest.fixture
def expire_timeout(monkeypatch):
    """`expire_timeout(event)` expires the running step's timer once `event` is set, whatever its length.

    A short real timeout could instead expire before the step has started, or during an earlier step.
    """
    from handrail.runtime import event_loop, timeouts

    def schedule_expiry(event):
        expired, check_deadline = threading.Event(), timeouts.Watchdog._check_deadline

        def expire_and_check(watch):
            if event.is_set() and not expired.is_set() and watch._deadline is not None:
                watch._deadline = 0
                pause = check_deadline(watch)
                expired.set()
                return pause
            return check_deadline(watch)

        class ExpiringQueue(SimpleQueue):
            """Makes a coroutine that started before the expiry reach its deadline too."""

            def __init__(self):
                self.is_expiring = not expired.is_set()

            def get(self, timeout=None):
                while timeout and self.is_expiring and self.empty():
                    if expired.wait(0.001):
                        raise Empty
                return super().get(timeout=timeout)

        def get_expiring_clock():
            is_expiring = not expired.is_set()
            return lambda: math.inf if is_expiring and expired.is_set() else time.monotonic()

        monkeypatch.setattr(event_loop, "get_timeout_clock", get_expiring_clock)
        monkeypatch.setattr(timeouts, "_POLL_SECONDS", 0.01)
        monkeypatch.setattr(timeouts.Watchdog, "_check_deadline", expire_and_check)
        monkeypatch.setattr(event_loop, "SimpleQueue", ExpiringQueue)

    return schedule_expiry


@pytest.fixture
def public_data():
    """The directory of public data sets, which is not part of the project."""
    directory = os.environ.get("HANDRAIL_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("HANDRAIL_TEST_DATA does not name the directory of public data")
    return Path(directory)
