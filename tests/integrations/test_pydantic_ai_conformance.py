"""Pydantic AI's conformance suite for durable engines, with each agent in a step of a local run."""

import asyncio
from itertools import count

import pytest
from pydantic_ai.durable_exec import conformance

from handrail import Context, Workflow
from handrail.integrations.pydantic_ai import HandrailDurability
from handrail.runtime.checkpoints import CheckpointLog


class StepEngine:
    """Fails the step after each agent run, so that a resume recovers the agent from the journal."""

    name = "Handrail"

    def __init__(self, engine):
        self.engine, self.run_numbers = engine, count()

    def durability(self):
        return HandrailDurability()

    async def run(self, agent, prompt):
        self.initial_checkpoints = []

        async def run_agent(ctx: Context) -> None:
            while self.initial_checkpoints:
                name, checkpoint = self.initial_checkpoints.pop(0)
                CheckpointLog(ctx._frame).save(name, checkpoint.payload)
            try:
                self.output = (await agent.run(prompt)).output
            except Exception as error:
                self.output = error
            self.checkpoints = list(CheckpointLog(ctx._frame).recovered.items())
            raise ConnectionError

        self.workflow = Workflow("conformance", run_agent)
        return await self.start_run()

    async def recover(self, run, *, after=None):
        if after is None:
            return self.build_result(await asyncio.to_thread(self.engine.resume, run.id))
        self.initial_checkpoints = self.checkpoints[: after + 1]  # the first one starts the agent's run
        return await self.start_run()

    async def start_run(self):
        run_id = f"run-{next(self.run_numbers)}"
        return self.build_result(await asyncio.to_thread(self.engine.run, self.workflow, run_id=run_id))

    def build_result(self, run):
        assert run.error.type == "ConnectionError"
        return conformance.EngineRun(run.id, self.output, [name for name, _ in self.checkpoints[1:]])


class TestHandrailDurability(conformance.DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, local_engine):
        return StepEngine(local_engine)
