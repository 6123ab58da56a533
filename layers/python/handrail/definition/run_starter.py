"""The context variable through which a step starts an independent run on the engine that runs it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from handrail.definition.workflow import Workflow
from handrail.journal.records import Actor

# Takes the workflow, its input, and the run's id, actor and requesters. It does nothing if that run exists.
RunStarter = Callable[[Workflow, Any, str, Actor | None, Sequence[str]], None]
RUN_STARTER: ContextVar[RunStarter | None] = ContextVar("run_starter", default=None)
