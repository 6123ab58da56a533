from collections.abc import Sequence

import pytest

from handrail import Actor, Approval, Chain, Context, Gathered, Swarm, Workflow, step
from handrail.definition.graph import build_graph
from handrail.engines.timeline import build_timeline
from handrail.errors import ConflictError, DefinitionError, NotFoundError
from handrail.testing import skip_time
from tests.support.swarms import (
    Count,
    Counting,
    Job,
    build_census_workflow,
    get_missing_reasons,
    list_record_kinds,
    merge,
    split,
)

REGIONS = ["emea", "apac", "amer"]
BOSS = Actor("boss", ("manager",))


def sign_off(**options):
    return Approval("sign_off", roles=["manager"], timeout=86_400, **options)


def is_apac(job: Job) -> bool:
    return job.region == "apac"


def test_swarm_distributes_slices_and_keeps_result_order(engine):
    run = engine.run(build_census_workflow(Counting()), REGIONS)

    assert (run.output.status, run.output.missing, run.output.partitions) == ("complete", [], REGIONS)
    assert run.output.results == [Count(region=r, total=n) for n, r in enumerate(REGIONS, 1)]


def test_swarm_merges_an_empty_split(engine):
    run = engine.run(build_census_workflow(Counting()), [])

    assert (run.output.status, run.output.results) == ("complete", [])


def test_swarm_isolates_a_failed_worker(engine):
    gathered = engine.run(build_census_workflow(Counting(broken=["apac"]), minimum=1), REGIONS).output

    assert (gathered.status, gathered.partitions) == ("partial", ["emea", "amer"])
    [missing] = gathered.missing
    assert (missing.partition, missing.index, missing.reason) == ("apac", 1, "failed")
    assert missing.detail == "ConnectionError: apac is down"


def test_swarm_fails_below_the_minimum_and_resumes_failed_branches(engine):
    work = Counting(broken=["apac"])
    run = engine.run(build_census_workflow(work), REGIONS)
    assert (run.status, run.error.type) == ("failed", "TooFewResultsError")
    assert '2 of 3 tasks gave a result, and 3 must; "apac": ConnectionError' in run.error.message

    work.broken.clear()

    assert engine.resume(run.id).output.partitions == REGIONS
    assert work.calls == {"emea": 1, "apac": 2, "amer": 1}


def test_swarm_waits_for_a_branch_approval(engine):
    work = Counting()
    run = engine.run(build_census_workflow(Chain(sign_off(when=is_apac), work), timeout=None), REGIONS)
    [task] = engine.tasks()
    assert (run.status, task.data["region"]) == ("waiting", "apac")

    assert engine.approve(task.id, actor=BOSS).output.partitions == REGIONS
    assert set(work.calls.values()) == {1}


def test_swarm_deadline_cancels_a_waiting_branch_if_partial_results_are_allowed(engine):
    run = engine.run(
        build_census_workflow(Chain(sign_off(when=is_apac), Counting()), timeout=30, minimum=1), REGIONS
    )
    [task] = engine.tasks()
    skip_time(31)

    with pytest.raises(ConflictError):
        engine.approve(task.id, actor=BOSS)
    engine.sweep()

    [missing] = engine.get(run.id).output.missing
    assert (missing.reason, missing.detail) == ("timeout", "still waiting (approval) at the deadline")
    assert engine.tasks() == []
    assert list_record_kinds(engine, run.id).count("joined") == 1


def test_swarm_joins_at_the_quorum(engine):
    run = engine.run(build_census_workflow(Chain(sign_off(when=is_apac), Counting()), quorum=2), REGIONS)

    assert (run.output.status, get_missing_reasons(run)) == ("partial", {"apac": "not_needed"})
    assert engine.tasks() == []


def test_nested_swarm_surfaces_an_inner_approval(engine):
    def split_offices(job: Job) -> list[Job]:
        return [job, Job(region=f"{job.region}-2", size=10)]

    def add_up(gathered: Gathered[Count]) -> Count:
        return Count(region=gathered.partitions[0], total=sum(count.total for count in gathered.results))

    inner = Swarm(
        split_offices, Chain(sign_off(when=is_apac), Counting()), add_up, partition="region", timeout=None
    )
    run = engine.run(build_census_workflow(inner, timeout=None), ["emea", "apac"])
    assert run.status == "waiting"

    run = engine.approve(engine.tasks()[0].id, actor=BOSS)

    assert [count.total for count in run.output.results] == [11, 12]


def test_swarm_cancel_closes_its_branches(engine):
    run = engine.run(build_census_workflow(Chain(sign_off(), Counting()), timeout=None), REGIONS)

    assert engine.cancel(run.id).status == "cancelled"
    assert engine.tasks() == []
    assert list_record_kinds(engine, run.id).count("cancelled") == 4


def test_swarm_deadline_excludes_paused_time(engine):
    run = engine.run(
        build_census_workflow(Chain(sign_off(when=is_apac), Counting()), timeout=30, minimum=1), REGIONS
    )
    engine.pause(run.id)
    skip_time(600)
    engine.sweep()

    assert engine.resume(run.id).status == "waiting"
    assert engine.approve(engine.tasks()[0].id, actor=BOSS).output.status == "complete"


def test_swarm_drops_an_expired_task(local_engine):
    def exceed_timeout(job: Job) -> Count:
        skip_time(6)
        return Count(region=job.region, total=0)

    run = local_engine.run(build_census_workflow(exceed_timeout, ttl=5, concurrency=1, minimum=1), REGIONS)

    assert get_missing_reasons(run) == {"apac": "expired", "amer": "expired"}


def test_swarm_branches_see_the_runs_input_and_have_keys_of_their_own(engine):
    def look(job: Job, ctx: Context) -> Count:
        assert ctx.output_of(split)[job.size - 1] == job
        return Count(region=ctx.idempotency_key, total=len(ctx.input))

    results = engine.run(build_census_workflow(look), ["emea", "emea"]).output.results

    assert [count.total for count in results] == [2, 2]
    assert results[0].region != results[1].region


def test_swarm_accepts_any_text_as_a_partition(local_engine):
    regions = ["a/b", "a:b", "a_b", "a_b#2", "", "北京", "x" * 500, '"$map']

    assert local_engine.run(build_census_workflow(Counting()), regions).output.partitions == regions


def test_swarm_minimum_fraction_is_exact(local_engine):
    names = [f"r{n}" for n in range(100)]

    run = local_engine.run(build_census_workflow(Counting(broken=names[7:]), minimum=0.07), names)

    assert len(run.output.results) == 7


def test_swarm_rejects_too_many_branches_before_starting(local_engine):
    work = Counting()
    run = local_engine.run(build_census_workflow(work), ["emea"] * 10_001)

    assert "the limit is 10,000" in run.error.message
    assert not work.calls


def test_swarm_reports_all_definition_errors():
    def merge_wrong_type(gathered: Gathered[int]) -> int: ...

    with pytest.raises(DefinitionError) as raised:
        Workflow("w", Swarm(split, Counting(), merge_wrong_type, partition="regoin", quorum=1.5, timeout=0))

    for cause in ('Did you mean "region"', "needs a quorum", "timeout above zero", '"results[]" to be int'):
        assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("option", "suggestion"),
    [
        ({"quorum": "all"}, "a quorum that is a count"),
        ({"quorum": True}, "a quorum that is a count"),
        ({"minimum": "all"}, "a minimum that is a count"),
        ({"concurrency": 2.5}, "whole number"),
        ({"agents": ["europe"]}, "SwarmAgent"),
        ({"partition": len}, "the name of a field"),
    ],
)
def test_swarm_rejects_an_option_of_the_wrong_type(option, suggestion):
    with pytest.raises(DefinitionError, match=suggestion):
        Workflow("w", Swarm(split, Counting(), merge, **option))


@pytest.mark.parametrize("kind", [Sequence[Job], tuple[Job, ...]])
def test_swarm_split_may_return_any_sequence(local_engine, kind):
    def split_to_tuple(regions: list[str]) -> kind:
        return tuple(split(regions))

    run = local_engine.run(
        Workflow("w", Swarm(split_to_tuple, Counting(), merge, partition="region")), REGIONS
    )
    assert run.output.partitions == REGIONS


def test_swarm_split_must_return_a_list():
    with pytest.raises(DefinitionError, match=r"needs a list of tasks, but .* returns Count"):
        Workflow("w", Swarm(Counting(), Counting(), merge))


class TestBackfill:
    def test_backfill_reruns_only_missing_branches_and_stops_after_the_merge(self, engine):
        work, sent = Counting(broken=["emea", "amer"]), []

        def send(gathered: Gathered[Count]) -> str:
            sent.append(gathered.status)
            return "sent"

        def merge_checked(gathered: Gathered[Count], ctx: Context) -> Gathered[Count]:
            assert (ctx.input, len(ctx.output_of(split))) == (REGIONS, 3)
            return gathered

        flow = Chain(Swarm(split, work, merge_checked, partition="region", minimum=1), send)
        run = engine.run(Workflow("census", flow), REGIONS)

        work.broken = {"amer"}
        first = engine.backfill(run.id)
        work.broken = set()
        second = engine.backfill(run.id)

        assert (first.output.partitions, get_missing_reasons(first)) == (["emea", "apac"], {"amer": "failed"})
        assert [count.total for count in second.output.results] == [1, 2, 3]
        assert (first.as_json()["backfill_of"], second.as_json()["backfill_of"]) == (run.id, first.id)
        assert engine.backfill(run.id).id == second.id
        assert (work.calls, sent) == ({"emea": 2, "apac": 1, "amer": 3}, ["partial"])

    def test_automatic_backfill_is_bounded(self, engine):
        work = Counting(broken=["apac"])
        engine.run(build_census_workflow(work, backfill_after=300, max_backfills=2, minimum=1), REGIONS)
        engine.sweep()
        assert work.calls["apac"] == 1

        for _ in range(3):
            skip_time(301)
            engine.sweep()

        assert work.calls == {"emea": 1, "apac": 3, "amer": 1}
        assert [run.status for run in engine.runs()] == ["completed"] * 3

    def test_scheduled_backfill_can_start_early(self, engine):
        work = Counting(broken=["apac"])
        run = engine.run(
            build_census_workflow(step(work, name="count"), backfill_after=3600, minimum=1), REGIONS
        )
        work.broken.clear()

        assert engine.backfill(run.id).output.status == "complete"
        assert len(engine.runs()) == 2

    def test_backfill_requires_a_missing_branch(self, engine):
        run = engine.run(build_census_workflow(Counting()), ["emea"])

        with pytest.raises(ConflictError, match="no partial join"):
            engine.backfill(run.id)
        with pytest.raises(NotFoundError):
            engine.backfill("nobody")


def test_graph_and_timeline_omit_the_backfill_exit(local_engine):
    workflow = build_census_workflow(Counting())
    run = local_engine.run(workflow, REGIONS)

    graph = build_graph(workflow.plan)
    [last_path] = [edge["from"] for edge in graph["edges"] if edge["to"] == "(end)"]
    assert last_path.endswith("/merge")
    assert build_timeline(local_engine, run.id)[-1]["step"] == last_path
