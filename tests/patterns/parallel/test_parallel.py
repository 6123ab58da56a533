import threading
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel

from handrail import Chain, Parallel
from handrail.engines.swarms import Swarms
from handrail.engines.verification import verify_run
from handrail.errors import DefinitionError, InvalidInputError
from handrail.patterns.parallel import Consensus, Source, Verdict
from handrail.testing import skip_time
from tests.support.feeds import ACME, Facts, Feed, Query, build_watch_workflow

NOON = datetime(2020, 1, 2, 12, tzinfo=UTC)


def build_weighted_sources(**sources):
    return {name: Source(Feed(**facts), reliability=weight) for name, (weight, facts) in sources.items()}


def test_parallel_votes_on_categories_and_weights_numbers(engine):
    sources = build_weighted_sources(
        filing=(0.9, {"outlook": "Growing", "revenue": 100, "as_of": NOON - timedelta(days=1)}),
        news=(0.55, {"outlook": "shrinking", "revenue": 104, "as_of": NOON}),
        blog=(0.3, {"outlook": "Not mentioned"}),
    )

    result = engine.run(build_watch_workflow(sources), ACME).output

    assert (result.status, result.value.outlook, result.disputed) == ("complete", "Growing", ["outlook"])
    assert result.value.revenue == pytest.approx(0.45 * 100 + 0.55 * 104)
    outlook = result.findings["outlook"]
    assert (outlook.supporting, outlook.dissenting, outlook.confidence) == (["filing"], ["news"], 0.6207)
    assert (result.findings["revenue"].status, result.findings["staff"].status) == ("agreed", "not_mentioned")


def test_parallel_reports_a_tie(local_engine):
    sources = build_weighted_sources(
        a=(0.1, {"outlook": "up"}), b=(0.2, {"outlook": " UP"}), c=(0.3, {"outlook": "down"})
    )

    result = local_engine.run(build_watch_workflow(sources), ACME).output

    assert (result.value.outlook, result.findings["outlook"].status) == (None, "tie")
    assert result.findings["outlook"].tied == [["a", "b"], ["c"]]


def test_parallel_keeps_numeric_types_and_flags_only_the_outlier(local_engine):
    sources = build_weighted_sources(
        a=(0.5, {"staff": 100, "price": "1.10", "revenue": 0.1}),
        b=(0.5, {"staff": 101, "price": "1.11", "revenue": 0.1}),
        c=(0.5, {"staff": 900, "price": "1.11", "revenue": float("nan")}),
    )

    result = local_engine.run(build_watch_workflow(sources), ACME).output

    assert (result.value.staff, str(result.value.price), result.value.revenue) == (101, "1.11", 0.1)
    assert result.findings["staff"].dissenting == ["c"]


def test_parallel_each_source_has_its_own_input_and_output(engine):
    class Ticker(BaseModel):
        symbol: str

    class Quote(BaseModel):
        price: Decimal
        outlook: Literal["up", "not_mentioned"]

    def get_quote(ticker: Ticker) -> Quote:
        assert ticker.model_dump() == {"symbol": "ACM"}
        return Quote(price=Decimal(5), outlook="not_mentioned")

    workflow = build_watch_workflow({"market": get_quote, "news": Feed(outlook="flat")}, facts=Facts)

    assert engine.run(workflow, {**ACME, "symbol": "ACM"}).output.value == Facts(outlook="flat", price=5)


def test_parallel_runs_sources_with_no_common_fields(local_engine):
    def measure_company(query: Query) -> int:
        return len(query.company)

    result = local_engine.run(
        build_watch_workflow({"length": measure_company, "news": Feed(staff=3)}), ACME
    ).output

    assert (result.readings["length"].value, result.readings["news"].value.staff) == (4, 3)
    assert (result.value, result.findings) == (None, {})


def test_parallel_timeout_covers_a_hung_step_and_a_slow_chain(local_engine):
    release = threading.Event()

    def block_until_released(query: Query) -> Facts:
        release.wait(20)
        return Facts()

    def sleep_briefly(query: Query) -> Query:
        time.sleep(0.06)
        return query

    slow = Source(Chain(sleep_briefly, sleep_briefly, Feed()), timeout=0.1)
    workflow = build_watch_workflow(
        {"hung": Source(block_until_released, timeout=0.1), "slow": slow, "news": Feed(staff=3)}
    )
    result = local_engine.run(workflow, ACME).output
    release.set()

    assert [(lost.source, lost.reason) for lost in result.lost] == [("hung", "timeout"), ("slow", "timeout")]
    assert (result.status, result.value.staff) == ("partial", 3)


class TestDegradation:
    @pytest.fixture
    def feeds(self):
        return {"a": Feed(outlook="up", staff=7), **{name: Feed(outlook="down") for name in "bcd"}}

    @pytest.fixture
    def sources(self, feeds):
        return {name: Source(feed, backup=Feed(outlook="flat")) for name, feed in feeds.items()}

    @staticmethod
    def set_failing_feeds(feeds, names):
        for name, feed in feeds.items():
            feed.down = name in names

    def test_parallel_applies_the_default_fallback_order(self, engine, feeds, sources):
        workflow, results = build_watch_workflow(sources, subject="company"), []
        for lost in ("", "a", "ab", "abc"):
            self.set_failing_feeds(feeds, lost)
            results.append(engine.run(workflow, {**ACME, "note": lost}).output)
        _, one, two, three = results

        assert [result.status for result in results] == ["complete", "degraded", "degraded", "partial"]
        assert (one.readings["a"].origin, one.findings["outlook"].dissenting) == ("history", [])
        assert (one.value.staff, one.findings["staff"].status) == (7, "filled")
        assert (two.value.outlook, [lost.replaced_by for lost in two.lost]) == (None, ["backup", "backup"])
        assert list(three.readings) == ["d"]
        assert three.warnings[0] == 'source "a" was lost (ConnectionError: no answer) and is left out'
        assert [source.backup.calls for source in sources.values()] == [1, 1, 0, 0]

    @pytest.mark.parametrize(("company", "hours"), [("Globex", 0), ("Acme", 25)])
    def test_parallel_uses_the_backup_when_history_is_stale_or_unrelated(
        self, local_engine, feeds, sources, company, hours
    ):
        workflow = build_watch_workflow(sources)
        local_engine.run(workflow, ACME)
        self.set_failing_feeds(feeds, "a")
        skip_time(hours * 3600)

        assert local_engine.run(workflow, {"company": company}).output.readings["a"].origin == "backup"

    def test_parallel_does_not_store_a_filled_value_as_history(self, local_engine, feeds):
        workflow, statuses = build_watch_workflow(feeds), []
        for _ in range(3):
            statuses.append(local_engine.run(workflow, ACME).output.status)
            self.set_failing_feeds(feeds, "a")
            skip_time(timedelta(hours=13))

        assert statuses == ["complete", "degraded", "partial"]

    def test_parallel_resume_calls_only_failed_sources(self, engine, feeds):
        self.set_failing_feeds(feeds, "ab")
        run = engine.run(build_watch_workflow(feeds, degradation=["partial", "fail"]), ACME)
        assert run.error.type == "TooFewResultsError"
        self.set_failing_feeds(feeds, "")

        assert engine.resume(run.id).output.status == "complete"
        assert [feed.calls for feed in feeds.values()] == [2, 2, 1, 1]

    @pytest.mark.parametrize("degradation", ["partial", "history", "backups"])
    def test_parallel_fails_until_one_source_answers(self, engine, feeds, degradation):
        self.set_failing_feeds(feeds, "abcd")
        run = engine.run(build_watch_workflow(feeds, degradation=degradation), ACME)
        assert (run.error.type, run.error.details["missing"]) == ("TooFewResultsError", list("abcd"))
        self.set_failing_feeds(feeds, "abc")

        assert list(engine.resume(run.id).output.readings) == ["d"]

    @pytest.mark.parametrize(
        ("recovered", "expected"),
        [("a", {"a": "live"}), ("d", {"b": "backup"}), ("ad", {"a": "live", "b": "backup"})],
    )
    def test_parallel_resume_calls_failed_sources_and_backups(self, engine, feeds, recovered, expected):
        sources = {"a": Source(feeds["a"], backup=feeds["c"]), "b": Source(feeds["b"], backup=feeds["d"])}
        self.set_failing_feeds(feeds, "abcd")
        run = engine.run(build_watch_workflow(sources, degradation="backups"), ACME)
        assert run.error.type == "TooFewResultsError"
        self.set_failing_feeds(feeds, set("abcd") - set(recovered))

        readings = engine.resume(run.id).output.readings

        assert {name: reading.origin for name, reading in readings.items()} == expected
        assert verify_run(engine.store, run.id).ok


def test_parallel_verifier_resolves_conflicts_and_records_metrics(engine):
    seen = []

    def verify(evidence: Consensus[Facts]) -> Verdict[Facts]:
        seen.append({name: reading.value.outlook for name, reading in evidence.readings.items()})
        return Verdict(value=Facts(outlook="down", staff=1), account="The filing is audited.", confidence=0.7)

    feeds = {
        "news": Feed(outlook="up", staff=9),
        "blog": Feed(outlook="up"),
        "filing": Feed(outlook="up", staff=9),
    }
    workflow = build_watch_workflow({**feeds, "dead": Feed(staff="many")}, verifier=verify)
    assert engine.run(workflow, ACME).output.verification is None
    feeds["filing"].facts["outlook"] = "down"

    run = engine.run(workflow, ACME)

    assert seen == [{"news": "up", "blog": "up", "filing": "down"}]
    assert (run.output.value, run.output.findings["outlook"].status) == (
        Facts(outlook="down", staff=9),
        "verified",
    )
    verification = run.output.verification
    assert (verification.confidence, verification.dissenting) == (0.7, ["news", "blog"])
    [info] = [record.info for record in engine.journal(run.id) if "parallel" in record.info]
    assert (info["disagreement_rate"], info["degradation_rate"]) == (0.5, 0.25)
    assert info["dispatch_ms"] > 0
    assert info["skew_ms"] >= 0


def test_parallel_feedback_changes_source_weights(engine):
    workflow = build_watch_workflow(
        build_weighted_sources(loud=(0.8, {"outlook": "up", "price": 5}), right=(0.75, {"outlook": "down"}))
    )
    run = engine.run(workflow, ACME)
    assert run.output.value.outlook == "up"
    swarms = Swarms(engine)

    once = swarms.feedback(run.id, {"outlook": "Down", "price": "9.00"})

    assert once == pytest.approx({"loud": 8 / 11, "right": 8.5 / 11})
    assert swarms.feedback(run.id, Facts(outlook="down", price=9)) == once
    assert engine.run(workflow, ACME).output.value.outlook == "down"
    with pytest.raises(InvalidInputError, match='Did you mean "outlook"'):
        swarms.feedback(run.id, {"outlok": "up"})
    with pytest.raises(InvalidInputError, match="must be a number"):
        swarms.feedback(run.id, {"price": "high"})


def test_parallel_requires_named_sources():
    with pytest.raises(DefinitionError, match="sources by name"):
        Parallel([len, sum])


def test_parallel_reports_all_definition_errors():
    class Strict(BaseModel):
        outlook: str

    sources = {"a b": Feed(), "c": Source(Feed(), reliability=2)}

    with pytest.raises(DefinitionError) as raised:
        build_watch_workflow(sources, facts=Strict, subject="compny", degradation=["panic"], verifier=Feed())

    for cause in ("named 'a b'", "reliability", "Let it be None", '"company"', "degradation", '"account"'):
        assert cause in str(raised.value)


def test_outliers_and_whole_numbers_are_not_averaged(engine):
    sources = build_weighted_sources(
        a=(0.5, {"staff": 1998, "revenue": 100}),
        b=(0.5, {"staff": 1998, "revenue": 101}),
        c=(0.5, {"staff": 2010, "revenue": 100_000}),
    )

    value = engine.run(build_watch_workflow(sources), ACME).output.value

    assert (value.staff, value.revenue) == (1998, 100.5)
