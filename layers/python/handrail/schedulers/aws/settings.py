"""The configuration of a stack, as its handlers and clients read it."""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, fields
from importlib import import_module
from pathlib import Path
from typing import Self

from handrail.definition.discovery import find_module_workflows
from handrail.definition.workflow import Workflow
from handrail.errors import NotFoundError

WORKFLOWS_FILE = "handrail-workflows.json"  # in the code bundle: each workflow's module
_MEGABYTES_PER_CPU = 1769  # Lambda gives a smaller function a proportional share of one CPU


@dataclass(frozen=True)
class Settings:
    """Each field is the environment variable HANDRAIL_<FIELD>."""

    journal_table: str
    index_table: str
    bucket: str
    bus: str
    source: str  # of this stack's events
    parameters: str  # the SSM path under which each workflow's current release is named
    release: str | None = None  # of the code in this process; a client has none
    function: str | None = None  # its permission profile
    task_topic: str | None = None
    timer_queue: str = ""  # the URL of the queue that ends deferrals

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> Self:
        variables = {field.name: f"HANDRAIL_{field.name.upper()}" for field in fields(cls)}
        return cls(**{name: environment[key] for name, key in variables.items() if key in environment})


def read_workflow_modules() -> dict[str, str]:
    """Return the module of each workflow in the code bundle, by the workflow's name."""
    path = Path(os.environ.get("LAMBDA_TASK_ROOT", ".")) / WORKFLOWS_FILE
    modules: dict[str, str] = json.loads(path.read_bytes())
    return modules


def load_bundled_workflow(name: str) -> Workflow:
    """Import only the module of workflow `name`, and return that workflow."""
    if name not in (modules := read_workflow_modules()):
        raise NotFoundError(f'this release has no workflow "{name}"')
    return find_module_workflows(import_module(modules[name]))[name]


def measure_busy_seconds() -> float:
    """Return the wall-clock time that this process's CPU use has taken, at its function's share of a CPU."""
    megabytes = int(os.environ.get("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", _MEGABYTES_PER_CPU))
    return time.process_time() * max(_MEGABYTES_PER_CPU / megabytes, 1)


@dataclass(frozen=True)
class Process:
    """The Lambda process environment. A test that runs many functions in one process gives each its own."""

    environment: Mapping[str, str]
    workflow: Callable[[str], Workflow]
    exit: Callable[[int], object]
    get_busy_seconds: Callable[[], float] = measure_busy_seconds


PROCESS = ContextVar("handrail_process", default=Process(os.environ, load_bundled_workflow, os._exit))  # noqa: B039
