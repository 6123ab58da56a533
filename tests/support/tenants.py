"""Workflows with a windowed budget for each tenant."""

import pytest
from pydantic import BaseModel

from handrail import Agent, Budget, Sensitive, Workflow, clock
from handrail.runtime.budgets.windows import compute_window_end
from handrail.testing import skip_time


class Job(BaseModel):
    tenant: Sensitive[str]


ACME, GLOBEX = {"tenant": "acme-corporation"}, {"tenant": "globex"}


def skip_to_next_window(window, seconds=60):
    skip_time(compute_window_end(window, clock.now()) - clock.now() + seconds)


@pytest.fixture
def within_one_hour():
    """No window ends during a test, unless the test skips time."""
    if compute_window_end("hour", clock.now()) - clock.now() < 600:
        skip_to_next_window("hour")
    yield
    clock.reset()


def build_budget(**options):
    return Budget(**{"window": "day", "key": lambda job: job.tenant, "name": "tenant", **options})


def build_agent(model, name="writer", **options):
    return Agent(name, prompt="Write.", model=model, **options)


def build_workflow(model, name="writing", **options):
    return Workflow(name, build_agent(model), input=Job, budget=build_budget(**options))


def list_statuses(engine, workflow, *jobs):
    return [engine.run(workflow, job).status for job in jobs]
