"""Runs that are started directly from Step Functions, with {"input": ...} and optionally {"run": ID}."""

import logging
from typing import Any

from handrail.engines.aws.engine import AwsEngine
from handrail.errors import RefusedError
from handrail.journal.records import Actor

logger = logging.getLogger("handrail")


def derive_run_id(task: dict[str, Any]) -> str:
    """Return the id in the execution's input, or else the execution's name."""
    return str(task["cursor"].get("run") or task["execution"].split(":")[7])


def start_queued_run(engine: AwsEngine, task: dict[str, Any]) -> None:
    """Start the run of an execution whose first `task` failed or was throttled. Idempotent."""
    try:
        input, actor = task["cursor"].get("input"), Actor(task["execution"])
        engine.start(task["workflow"], input, run_id=derive_run_id(task), actor=actor)
    except RefusedError as error:  # its message may quote the input
        log_fields = {"execution": task["execution"], "error": type(error).__name__}
        logger.error("The queued start was refused", extra=log_fields)
