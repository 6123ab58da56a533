"""The handlers' structured logs and embedded metrics."""

import logging
import sys
from typing import TYPE_CHECKING, Any

from aws_lambda_powertools import Logger

from handrail import clock
from handrail.journal.records import Record
from handrail.runtime.lane import Lane
from handrail.schedulers.aws.settings import PROCESS
from handrail.telemetry.emf import format_metric_line, format_record_lines, get_metric_namespace
from handrail.telemetry.observer import get_trace_observer

if TYPE_CHECKING:
    from handrail.engines.aws.engine import AwsEngine

_MIN_GAUGE_INTERVAL_SECONDS = 240  # so that every five-minute period has a value
_NEXT_GAUGES = ("gauges", "next")

# Powertools configures the standard logger of this name, and so also the steps' loggers below it.
_powertools = Logger(service="handrail", utc=True)
logger = logging.getLogger("handrail")


def begin_invocation(context: Any) -> None:
    _powertools.append_keys(request_id=context.aws_request_id)


def observe_record(lane: Lane, record: Record) -> None:
    namespace = get_metric_namespace(PROCESS.get().environment["HANDRAIL_PARAMETERS"])
    sys.stdout.write("".join(format_record_lines(namespace, record, lane.origin)))
    sys.stdout.flush()
    if trace := get_trace_observer():
        trace(lane, record)


def emit_gauges(engine: AwsEngine) -> bool:
    """Emit the gauges if they are due, and return whether they were.

    Counting reads whole indexes, so the interval grows with its cost.
    """
    from handrail.engines import stats
    from handrail.engines.parts.limit_queries import compute_limit_gauges

    store, started = engine.store, clock.now()
    if (due := store.get_document(*_NEXT_GAUGES)) and float(due.data) > started:
        return False
    store.update_document(*_NEXT_GAUGES, lambda _: b"%f" % (started + 6 * 3600))  # in case of a timeout
    namespace = get_metric_namespace(engine.settings.parameters)
    try:
        for workflow, metric in stats.compute_gauges(store):
            sys.stdout.write(format_metric_line(namespace, clock.now(), workflow, [metric], {}))
        for metrics in compute_limit_gauges(store):
            sys.stdout.write(format_metric_line(namespace, clock.now(), None, metrics, {}))
        sys.stdout.flush()
    finally:
        interval = max(_MIN_GAUGE_INTERVAL_SECONDS, 100 * (clock.now() - started))
        store.update_document(*_NEXT_GAUGES, lambda _: b"%f" % (started + interval))
    return True
