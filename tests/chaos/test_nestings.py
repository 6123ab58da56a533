"""Any pattern inside any other gives the same journal on both engines."""

import itertools

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from handrail import Chain, LocalEngine, Workflow, clock
from handrail.engines.verification import verify_run
from handrail.journal.records import ENDED
from handrail.testing import outline, run_alike
from handrail.testing.aws import MotoEngine
from tests.chaos import builders
from tests.chaos.nestings import LEAVES, WRAPPERS, build, generate_trees
from tests.chaos.sampling import IS_FULL_RUN, SEED, create_rng, select_size
from tests.chaos.scenarios import send_signal


def finish(engine, run_id):
    for _ in range(100):
        if (run := engine.get(run_id)).status in ENDED:
            return run
        send_signal(engine, run)
    raise AssertionError(f"{run} does not end")


def check_engines_agree(tree, local, aws):
    workflow = Workflow("nested", build(tree, itertools.count()))
    outputs = "parallel" not in str(tree)  # a consensus holds the time of each reading
    run_id = run_alike(local, aws, workflow, 0, outputs=outputs).id
    local_run = finish(local, run_id)
    clock.reset()
    aws_run = finish(aws, run_id)

    assert (local_run.status, local_run.error) == ("completed", None)
    assert (aws_run.status, aws_run.output) == (local_run.status, local_run.output)
    assert outline(aws, run_id, outputs=outputs) == outline(local, run_id, outputs=outputs)
    assert verify_run(local.store, run_id).ok
    assert verify_run(aws.store, run_id).ok


DURABLE_TREES = [
    *((pattern, ("durable",)) for pattern in [*WRAPPERS, "durable"]),
    *(("durable", (pattern,)) for pattern in LEAVES),
    *(("durable", (pattern, ("add",))) for pattern in WRAPPERS),
    ("chain", ("durable",), ("durable",)),
]


def build_as_chain(tree, numbers):
    """Like `build`, with each durable function replaced by the Chain that gives the same result."""
    kind, *inner = tree
    flows, name = [build_as_chain(each, numbers) for each in inner], f"{kind}{next(numbers)}"
    if kind == "durable":
        flows = [builders.build_add(name), *(flows or [builders.build_add(f"{name}_inner")])]
    return Chain(*flows) if kind in ("chain", "durable") else getattr(builders, f"build_{kind}")(name, *flows)


def format_tree(tree):
    return "-".join(part if isinstance(part, str) else format_tree(part) for part in tree)


@pytest.mark.parametrize("tree", DURABLE_TREES, ids=format_tree)
def test_durable_function_nests_with_every_pattern(tree, local_engine):
    outputs = []
    for build_flow in (build, build_as_chain):
        workflow = Workflow(build_flow.__name__, build_flow(tree, itertools.count()))
        run = finish(local_engine, local_engine.run(workflow, 0).id)
        assert (run.status, run.error) == ("completed", None)
        assert verify_run(local_engine.store, run.id).ok
        outputs.append(run.output)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    "tree", DURABLE_TREES if IS_FULL_RUN else create_rng("durable").sample(DURABLE_TREES, 1), ids=format_tree
)
def test_nested_durable_function_writes_equal_journals_on_both_engines(tree, local_engine, aws_engine):
    check_engines_agree(tree, local_engine, aws_engine)


def test_nested_patterns_write_equal_journals_on_both_engines(tmp_path, record_property):
    trees = []

    @seed(SEED)
    @settings(
        max_examples=select_size(2, 40),
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking would take minutes, and the trees are small
        suppress_health_check=list(HealthCheck),
    )
    @given(generate_trees(2) | generate_trees(3) if IS_FULL_RUN else generate_trees(2))
    def check(tree):
        trees.append(tree)
        clock.reset()
        with LocalEngine(tmp_path / f"{len(trees)}.db") as local, MotoEngine() as aws:
            check_engines_agree(tree, local, aws)

    check()
    record_property("random nestings", len(trees))
