"""Default completion rules of fan-outs, and deadlines around waits."""

from datetime import timedelta

import pytest

from handrail import Actor, Approval, Chain, Gathered, Parallel, Sleep, Source, Swarm, WaitFor, Workflow
from handrail.errors import DefinitionError
from handrail.testing import skip_time
from tests.support.swarms import Count, Counting, Job, build_census_workflow, merge, split

REGIONS = ["emea", "apac", "amer"]
TWO_DAYS = timedelta(days=2)
WAITS = {
    "sleep": Sleep(TWO_DAYS),
    "approval": Approval("sign_off", roles=["manager"]),
    "event": WaitFor("reply"),
    "open_ended_event": WaitFor("reply", timeout=None),
}


def get_size(job: Job) -> int:
    return job.size


def repeat_job(job: Job) -> list[Job]:
    return [job]


@pytest.mark.parametrize(
    ("options", "broken", "expected_status"),
    [
        ({}, ["apac"], "failed"),
        ({}, REGIONS, "failed"),
        ({"quorum": 2}, ["apac"], "completed"),
        ({"quorum": 2}, ["apac", "amer"], "failed"),
        ({"quorum": 5}, [], "completed"),
        ({"quorum": 2, "minimum": 1}, ["apac", "amer"], "completed"),
        ({"minimum": 0}, REGIONS, "completed"),
    ],
)
def test_swarm_requires_every_result_unless_minimum_or_quorum_allows_fewer(
    local_engine, options, broken, expected_status
):
    assert (
        local_engine.run(build_census_workflow(Counting(broken), **options), REGIONS).status
        == expected_status
    )


def test_swarm_outlasts_a_two_day_sleep_by_default(engine):
    run = engine.run(build_census_workflow(Chain(Sleep(TWO_DAYS), Counting())), ["emea"])
    skip_time(timedelta(days=1))
    engine.sweep()
    assert engine.get(run.id).status == "waiting"

    skip_time(timedelta(days=1))
    engine.sweep()

    assert engine.get(run.id).output.status == "complete"


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_swarm_rejects_a_deadline_shorter_than_a_wait_unless_partial_results_are_allowed(wait):
    work = Chain(wait, Counting())
    for options in ({}, {"minimum": 1.0}, {"quorum": 1.0}):
        with pytest.raises(DefinitionError, match='timeout of 60 s, but the wait "swarm/work/'):
            build_census_workflow(work, timeout=60, **options)
    for options in ({"minimum": 1}, {"quorum": 0.5}):
        assert build_census_workflow(work, timeout=60, **options).plan.nodes["swarm/gather"].timeout == 60


def test_swarm_compares_its_deadline_with_the_waits_of_nested_swarms():
    def define(**inner_options):
        inner = Swarm(repeat_job, WAITS["event"], merge_jobs, **inner_options)
        return Workflow("nested", Swarm(split, inner, merge, timeout=60))

    def merge_jobs(gathered: Gathered[Job]) -> Count: ...

    with pytest.raises(DefinitionError, match="can last 604800 s"):
        define()
    assert define(timeout=30, minimum=0).name == "nested"


def test_parallel_outlasts_a_sources_approval_by_default(engine):
    sources = {"reviewed": Chain(WAITS["approval"], get_size), "direct": get_size}
    engine.run(Workflow("sources", Parallel(sources)), {"region": "emea"})
    skip_time(TWO_DAYS)
    engine.sweep()
    [task] = engine.tasks()

    run = engine.approve(task.id, actor=Actor("boss", ("manager",)))

    assert (run.output.status, list(run.output.readings)) == ("complete", ["reviewed", "direct"])


def test_parallel_rejects_a_timeout_shorter_than_a_wait_if_no_source_may_be_lost():
    sources = {"reviewed": Source(Chain(WAITS["approval"], get_size), timeout=60)}

    with pytest.raises(DefinitionError, match='gives "reviewed" a timeout of 60 s'):
        Workflow("sources", Parallel(sources, degradation="fail"))
