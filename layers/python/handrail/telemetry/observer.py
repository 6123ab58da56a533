"""Enables tracing without importing OpenTelemetry in a process that does not use it."""

import sys
from collections.abc import Callable

from handrail.journal.records import Record
from handrail.runtime.lane import Lane


def get_trace_observer() -> Callable[[Lane, Record], None] | None:
    """Return the function that turns records into spans, if this process has loaded OpenTelemetry's SDK."""
    if "opentelemetry.sdk.trace" not in sys.modules:
        return None
    from handrail.telemetry import tracing

    return tracing.record_span
