import pytest

from handrail import Agent, Budget, Chain, Context, File, Gathered, Swarm, Workflow
from handrail.engines.replay import replay
from handrail.errors import InvalidInputError
from handrail.testing.models import ScriptedModel


def test_replay_supplies_a_branch_step_with_its_input_context_and_key(engine):
    calls = []

    def split(size: int) -> list[int]:
        return list(range(size))

    def process_number(number: int, ctx: Context) -> int:
        calls.append((number, ctx.input, ctx.output_of(split), ctx.idempotency_key))
        return number

    def merge(gathered: Gathered[int]) -> int:
        calls.append("merge")
        return sum(gathered.results)

    run = engine.run(Workflow("spread", Swarm(split, process_number, merge)), 2)
    before, original = list(engine.journal(run.id)), calls[:2]
    calls.clear()

    replays = [replay(engine, run.id, "process_number", nth=nth) for nth in (1, 2)]

    assert [(done.same, done.times) for done in replays] == [(True, 2)] * 2
    assert sorted(calls) == sorted(original)
    assert list(engine.journal(run.id)) == before
    with pytest.raises(InvalidInputError, match="ran 2 time"):
        replay(engine, run.id, "process_number", nth=3)


def test_replay_calls_the_model_despite_an_exhausted_budget(local_engine):
    agent = Agent("name", prompt="Name a fruit.", model=ScriptedModel("pear", "plum"))
    run = local_engine.run(Workflow("naming", agent, budget=Budget(calls=1)), "please")
    ledgers = local_engine.store.list_documents(f"budget:{run.id}")

    done = replay(local_engine, run.id, "name")

    assert (done.recorded.output, done.output, done.same) == ("pear", "plum", False)
    assert local_engine.store.list_documents(f"budget:{run.id}") == ledgers != []


def test_replay_reads_the_runs_files(local_engine):
    def read(file: File) -> str:
        return file.read().decode()

    workflow = Workflow("reading", Chain(read))
    run = local_engine.run(workflow, local_engine.upload(workflow, b"hello", "note.txt"))

    assert replay(local_engine, run.id, "read").output == "hello"
