"""Statistics from rollups always equal those of the runs in the store."""

import random
from collections import Counter

import pytest

import handrail
from handrail import Actor, Agent, Chain, Gathered, Swarm, Workflow, clock
from handrail.cli.text import format_percent
from handrail.engines import retention
from handrail.engines.rollups import compaction
from handrail.engines.stats import stats
from handrail.errors import StoreError
from handrail.testing import skip_time
from handrail.testing.models import Reply, ScriptedModel
from tests.support import shop_orders
from tests.support.cli import invoke
from tests.support.polling import wait_until
from tests.support.shop_orders import build_order, signed, unindexed

MANAGER = Actor("manager-1", ("manager",))


@pytest.fixture(autouse=True)
def _use_small_segments(monkeypatch):
    monkeypatch.setattr(compaction, "SEGMENT_SIZE", 2)
    monkeypatch.setattr(compaction, "_LISTING_SIZE", 7)
    monkeypatch.setattr(shop_orders, "is_stock_available", [])


def check_statistics(engine, since=None):
    """Compare with the run list, and with statistics that read every journal instead of rollups."""
    actual = stats(engine.store, since=since)["workflows"]
    counts = {(each["workflow"], *item) for each in actual for item in each["statuses"].items()}
    listed = Counter((run.workflow, run.status) for run in engine.runs(since=since, limit=1000))
    assert counts == {(*key, count) for key, count in listed.items()}

    def summarize(workflows):
        return {
            (each["workflow"], step["step"]): (
                step["attempts"],
                step["failures"],
                step["ms"] and step["ms"]["p95"],
            )
            for each in workflows
            for step in each["steps"]
        }

    assert summarize(actual) == summarize(stats(engine.store, since=since, runs=1000)["workflows"])


def resume_failed_run(engine, run_id):
    shop_orders.is_stock_available.append(True)
    engine.wait(engine.resume(run_id).id)
    shop_orders.is_stock_available.clear()


def prune_runs(engine, seconds):
    retention.prune_runs(engine.store, retention.list_expired_runs(engine.store, seconds), MANAGER)


def test_rollups_follow_status_changes_and_pruning(engine):
    engine.run(unindexed, build_order("1"), run_id="completed")
    engine.run(unindexed, build_order("2", quantity=500), run_id="failed")
    engine.run(signed, build_order("3"), run_id="waiting")
    stats(engine.store)
    skip_time(2 * 86_400)
    check_statistics(engine)

    resume_failed_run(engine, "failed")
    engine.cancel("waiting")
    prune_runs(engine, 86_400)
    check_statistics(engine)
    assert stats(engine.store)["runs"] == 2


def test_resumed_run_has_one_duration(engine):
    engine.run(unindexed, build_order("2", quantity=500), run_id="failed")
    skip_time(1000)
    resume_failed_run(engine, "failed")

    [workflow] = stats(engine.store)["workflows"]
    assert workflow["seconds"]["mean"] >= 1000


@pytest.mark.parametrize("seed", range(4))
def test_rollups_match_the_store_after_random_operations(local_engine, monkeypatch, seed):
    engine, generator, started_at = local_engine, random.Random(seed), clock.now()
    compare_and_swap = engine.store.compare_and_swap

    def write_unreliably(namespace, key, version, data):
        """Lose a third of the compactions' writes, as a crash or a conflict would."""
        return generator.random() > 1 / 3 and compare_and_swap(namespace, key, version, data)

    def apply_to_run(status, operation):
        if runs := engine.runs(status=status):
            operation(generator.choice(runs).id)

    def start_run():
        engine.run(
            generator.choice([unindexed, signed]), build_order("1", quantity=generator.choice([1, 500]))
        )

    operations = [
        *[start_run] * 7,
        lambda: skip_time(generator.choice([30, 400, 40_000, 300_000])),
        lambda: skip_time(400),
        lambda: apply_to_run("failed", lambda run_id: resume_failed_run(engine, run_id)),
        lambda: apply_to_run("waiting", engine.cancel),
        lambda: apply_to_run(
            "waiting", lambda id: engine.approve(engine.tasks(run_id=id)[0].id, actor=MANAGER)
        ),
        lambda: prune_runs(engine, 300_000),
    ]
    monkeypatch.setattr(engine.store, "compare_and_swap", write_unreliably)
    for _ in range(40):
        for operation in generator.choices(operations, k=3):
            operation()
        check_statistics(
            engine, generator.choice([None, clock.to_datetime(generator.uniform(started_at, clock.now()))])
        )


def test_stats_reads_no_journal_and_few_rows_once_compacted(local_engine, monkeypatch):
    store = local_engine.store
    for number in range(12):
        local_engine.run(unindexed, build_order("1", quantity=500 if number == 5 else 1))
    stats(store)
    skip_time(2 * 86_400)
    expected, listed_rows, list_runs = stats(store), [], store.list_runs

    def record_rows(*args, **kwargs):
        listed_rows.extend(rows := list_runs(*args, **kwargs))
        return rows

    monkeypatch.setattr(store, "list_runs", record_rows)
    monkeypatch.setattr(store, "read", None)
    assert stats(store) == expected
    assert len(listed_rows) == 2  # the newest run, and the failed one


def test_stats_counts_every_run_before_it_has_measured_them(local_engine, monkeypatch):
    for _ in range(5):
        local_engine.run(unindexed, build_order("1"))
    measure_run = compaction.measure_run
    monkeypatch.setattr(compaction, "measure_run", lambda *args: skip_time(1000) or measure_run(*args))

    reports = [stats(local_engine.store, seconds=500)["workflows"][0] for _ in range(3)]
    assert [report["runs"] for report in reports] == [5, 5, 5]
    assert (reports[0]["unmeasured_runs"] > 0, reports[0]["is_cost_partial"]) == (True, True)
    assert stats(local_engine.store)["workflows"][0]["steps"][0]["attempts"] == 5


def test_sweeper_compacts_only_after_statistics_were_read(aws_engine):
    def count_folded_runs_after_sweep():
        skip_time(400)
        aws_engine.sweep()
        days = {compaction._get_day_start(run.page_key[0]) for run in aws_engine.runs()}
        segments = [each for day in days for each in compaction._load_day(aws_engine.store, day).values()]
        return sum(segment.counts.total() for segment in segments)

    aws_engine.run(unindexed, build_order("1"))
    assert count_folded_runs_after_sweep() == 0
    stats(aws_engine.store)
    aws_engine.run(unindexed, build_order("2"))
    assert count_folded_runs_after_sweep() == 2


def test_stats_works_for_a_caller_who_cannot_write(local_engine, monkeypatch):
    def deny(*args):
        raise StoreError("access denied")

    local_engine.run(unindexed, build_order("1"))
    monkeypatch.setattr(local_engine.store, "compare_and_swap", deny)
    assert stats(local_engine.store)["workflows"][0]["statuses"] == {"completed": 1}


def test_cost_with_an_unpriced_model_is_partial(local_engine):
    def build_agent(name, model_name):
        model = ScriptedModel(Reply("fine", input_tokens=1000, output_tokens=1000), name=model_name)
        return Agent(name, model=model, prompt="Answer.")

    local_engine.run(
        Workflow("mixed", Chain(build_agent("a", "openai:gpt-4o-mini"), build_agent("b", "openai:custom"))),
        "Hi",
    )

    [report] = stats(local_engine.store)["workflows"]
    assert (report["cost"], report["is_cost_partial"], report["unpriced_calls"]) == (
        pytest.approx(0.00075),
        True,
        1,
    )
    assert [step["is_cost_partial"] for step in report["steps"] if step["tokens"]] == [False, True]
    for command in ("stats", "runs"):
        assert "(partial)" in invoke(command, "--store", local_engine.store.path).out


def test_stats_progresses_when_counting_outlasts_a_request(local_engine, monkeypatch):
    store, list_runs = local_engine.store, local_engine.store.list_runs
    for _ in range(20):
        local_engine.run(unindexed, build_order("1"))
        skip_time(86_400)

    def list_slowly(where, limit, oldest_first=False):
        skip_time(2 if oldest_first else 0)
        return list_runs(where, limit, oldest_first=oldest_first)

    monkeypatch.setattr(store, "list_runs", list_slowly)
    reports = []
    for _ in range(12):
        started_at = clock.now()
        reports.append(stats(store, seconds=9))
        assert clock.now() - started_at < 20
    assert reports[0]["more"]
    for report in reports:
        [workflow] = report["workflows"]
        assert report["more"] == (report["runs"] < 20)
        assert workflow["is_cost_partial"] == (report["more"] or workflow["unmeasured_runs"] > 0)
    assert (reports[-1]["runs"], reports[-1]["workflows"][0]["unmeasured_runs"]) == (20, 0)


def test_stats_has_no_rate_or_percentile_without_samples(local_engine):
    local_engine.run(signed, build_order("1"))
    [report] = stats(local_engine.store)["workflows"]
    assert (report["statuses"], report["failure_rate"], report["seconds"]) == ({"waiting": 1}, None, None)

    def list_no_tasks(count: int) -> list[int]:
        return []

    def copy_number(number: int) -> int:
        return number

    def count_results(gathered: Gathered[int]) -> int:
        return len(gathered.results)

    empty = Workflow("empty", Swarm(list_no_tasks, copy_number, count_results))
    assert local_engine.run(empty, 0).status == "completed"
    [report] = stats(local_engine.store, workflow="empty")["workflows"]
    assert report["failure_rate"] == 0
    assert not any(step.keys() & {"dispatch_ms", "skew", "degradation"} for step in report["steps"])


def test_stats_command_shows_no_failure_rate_for_a_step_that_is_still_retrying(local_engine):
    @handrail.step(retries=1, backoff=3600)
    def call_bank(number: int) -> int:
        raise ConnectionError("the bank is down")

    handle = local_engine.start(Workflow("retrying", call_bank), 1)
    wait_until(lambda: any(record.kind == "retry" for record in local_engine.journal(handle.id)))
    [row] = [
        line
        for line in invoke("stats", "--store", local_engine.store.path).out.splitlines()
        if "bank" in line
    ]
    assert "%" not in row
    local_engine.cancel(handle.id)


@pytest.mark.parametrize(("ratio", "expected"), [(0, "0%"), (0.004, "<1%"), (0.996, ">99%"), (1, "100%")])
def test_format_percent_never_rounds_to_none_or_all(ratio, expected):
    assert format_percent(ratio) == expected
