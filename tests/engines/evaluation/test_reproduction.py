"""An unchanged definition with recorded replies reproduces every run, and executes only what is pure."""

import itertools

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from handrail import LocalEngine, Workflow, clock, evaluate
from handrail.engines.evaluation.export import export_dataset
from handrail.journal.records import ENDED
from handrail.testing.aws import MotoEngine
from tests.chaos import execution_log
from tests.chaos.nestings import LEAVES, WRAPPERS, build, generate_trees
from tests.chaos.sample_workflows import compensated_values
from tests.chaos.samples import SAMPLE_DIRECTORY, WORKFLOWS, read_sample
from tests.chaos.sampling import IS_FULL_RUN, SEED, create_rng, select_size
from tests.chaos.scenarios import send_signal

PURE_CALLS = {"route", "check"}  # of a routing function and of a validator


def check_reproduction(tree, engine, directory, monkeypatch, answer_count=100):
    """Record a run of `tree` with at most `answer_count` answers; evaluate it from the store and a file."""
    workflow = Workflow("nested", build(tree, itertools.count()))
    run = engine.run(workflow, 0)
    for _ in range(answer_count):
        if (run := engine.get(run.id)).status in ENDED:
            break
        send_signal(engine, run)
    export_dataset(workflow, engine, directory / "runs.jsonl")
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(execution_log, "record_execution", calls.append)
        reports = [
            evaluate(workflow, engine, recorded_model=True),
            evaluate(workflow, dataset=directory / "runs.jsonl", recorded_model=True),
        ]
    assert [(case.verdict, case.differences) for report in reports for case in report.cases] == [
        ("same", ())
    ] * 2
    assert set(calls) <= PURE_CALLS
    assert [report.after.tokens for report in reports] == [reports[0].before.tokens] * 2


def list_pattern_cases():
    trees = [
        (outer, (leaf,))
        for outer, leaf in zip([*WRAPPERS, "durable"] * 2, itertools.cycle([*LEAVES, "durable"]))
    ]
    aws_trees = trees if IS_FULL_RUN else create_rng("evaluation").sample(trees, 2)
    return [
        pytest.param(name, tree, id=f"{name}-{tree[0]}-{tree[1][0]}", marks=getattr(pytest.mark, name))
        for name, selected_trees in (("local", trees), ("aws", aws_trees))
        for tree in selected_trees
    ]


@pytest.mark.parametrize(("engine", "tree"), list_pattern_cases(), indirect=["engine"])
def test_evaluation_reproduces_each_pattern(engine, tree, tmp_path, monkeypatch):
    check_reproduction(tree, engine, tmp_path, monkeypatch)


@pytest.mark.parametrize("engine_name", ["local", pytest.param("aws", marks=pytest.mark.aws)])
def test_evaluation_reproduces_random_nestings(engine_name, tmp_path_factory, monkeypatch):
    is_local = engine_name == "local"

    @seed(SEED)
    @settings(
        max_examples=select_size(12, 300) if is_local else select_size(2, 20),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(generate_trees(2) | generate_trees(3 if is_local else 1), st.sampled_from([100, 100, 0, 1]))
    def check(tree, answer_count):
        directory = tmp_path_factory.mktemp("nesting")
        try:
            with LocalEngine(directory / "runs.db") if is_local else MotoEngine() as engine:
                check_reproduction(tree, engine, directory, monkeypatch, answer_count)
        finally:
            clock.reset()

    check()


@pytest.mark.parametrize("path", sorted(SAMPLE_DIRECTORY.glob("*.sqlite.xz")), ids=lambda path: path.stem)
def test_evaluation_reproduces_the_runs_of_each_stored_format(path, tmp_path):
    (tmp_path / "runs.db").write_bytes(read_sample(path)[0])
    compensated_values.clear()
    with LocalEngine(tmp_path / "runs.db") as engine:
        names = {run.workflow for run in engine.runs()}
        cases = [
            case for name in names for case in evaluate(WORKFLOWS[name], engine, recorded_model=True).cases
        ]
    assert len(cases) > 25
    assert {case.id: case.reason or case.differences for case in cases if case.verdict != "same"} == {
        "erased": "erased"
    }
    assert compensated_values == []
