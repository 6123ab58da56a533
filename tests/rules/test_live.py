import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from handrail import Actor, Router, Workflow
from handrail.engines.tables import LiveTables
from handrail.errors import ConflictError, DefinitionError, InvalidInputError
from handrail.patterns.router import live_table
from handrail.rules.canary import choose_arm
from handrail.rules.io.export import dump_table
from handrail.testing import skip_time
from tests.support.routers import OPERATOR, ROUTES, Order, accept, build_threshold_table, deploy
from tests.support.rule_oracle import build_table


def raise_unknown_team(order: Order) -> str:
    raise RuntimeError("no such team")


deployed = deploy(build_threshold_table(100), ROUTES | {"broken": raise_unknown_team})


def label(engine, workflow, value=50, run_id=None):
    return engine.run(workflow, {"value": value}, run_id=run_id).output.split()[0]


def test_live_table_publishes_and_rolls_back(engine):
    tables = LiveTables(engine.store, deployed)
    assert label(engine, deployed) == "accept"
    tables.publish(build_threshold_table(10), OPERATOR, note="audit week")
    skip_time(60)
    assert label(engine, deployed) == "inspect"
    assert tables.rollback(Actor("operator-2"))["table"] == build_threshold_table(100).sha256
    skip_time(60)
    assert label(engine, deployed) == "accept"
    assert [(e["action"], e["actor"]["id"], e["table"], e["note"]) for e in tables.history()] == [
        ("rolled back", "operator-2", build_threshold_table(100).sha256, ""),
        ("published", "operator-1", build_threshold_table(10).sha256, "audit week"),
    ]
    with pytest.raises(ConflictError, match="no earlier table"):
        tables.rollback(OPERATOR)
    assert (
        tables.rollback(OPERATOR, to=build_threshold_table(10).sha256[:8])["table"]
        == build_threshold_table(10).sha256
    )


def test_live_table_refreshes_once_per_interval(local_engine, monkeypatch):
    worker, reads, read = deploy(build_threshold_table(100)), [], local_engine.store.get_document
    assert label(local_engine, worker) == "accept"
    LiveTables(local_engine.store, deploy(build_threshold_table(100))).publish(
        build_threshold_table(10), OPERATOR
    )
    monkeypatch.setattr(local_engine.store, "get_document", lambda *key: reads.append(key) or read(*key))
    assert (label(local_engine, worker), reads) == ("accept", [])
    skip_time(60)
    assert label(local_engine, worker) == "inspect"


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (build_threshold_table(1, "burn"), "has no route"),
        (build_table(("inspect", ("weight", "gt", 1)), default="accept"), "has no field"),
        (build_table(("inspect", ("value", "gt", 1)), default=None), "no default"),
        (build_table(*[("inspect", ("value", "gt", 1))] * 2, default="accept"), "can never fire"),
    ],
)
def test_live_table_is_never_replaced_by_an_invalid_one(local_engine, table, cause):
    tables = LiveTables(local_engine.store, deployed)
    with pytest.raises(DefinitionError, match=cause):
        tables.publish(table, OPERATOR)
    assert (tables.status()["table"], tables.history()) == (build_threshold_table(100).sha256, [])


def test_live_table_precedence_after_a_later_deploy(local_engine, caplog):
    first = deploy(build_threshold_table(100), ROUTES | {"special": ROUTES["inspect"]})
    LiveTables(local_engine.store, first).publish(build_threshold_table(10, "special"), OPERATOR)

    same_table = deploy(build_threshold_table(100), first.flow.routes)
    assert label(local_engine, same_table) == "inspect"

    new_table = deploy(build_threshold_table(70), first.flow.routes)
    assert label(local_engine, new_table) == "accept"
    assert label(local_engine, first) == "inspect"  # runs pinned to the old release
    assert len(LiveTables(local_engine.store, new_table).history()) == 1

    route_removed = deploy(build_threshold_table(100))
    assert label(local_engine, route_removed) == "accept"
    assert "does not fit this release" in caplog.text
    status = LiveTables(local_engine.store, route_removed).status()
    assert status["table"] == status["deployed"] != status["published"]


def test_live_table_reloads_a_changed_file_unless_invalid(local_engine, tmp_path, caplog):
    file = tmp_path / "routes.csv"
    file.write_bytes(dump_table(build_threshold_table(100), file.name))
    workflow = deploy(file)
    for content, expected in [
        (dump_table(build_threshold_table(10), file.name), "inspect"),
        (b"value,action\n> 1,", "inspect"),
        (b"value,action\n,accept", "accept"),
    ]:
        file.write_bytes(content)
        skip_time(1)
        assert label(local_engine, workflow) == expected
    assert "its last good version stays" in caplog.text


def test_canary_is_compared_and_rolled_back(engine):
    tables, candidate = LiveTables(engine.store, deployed), build_threshold_table(10, "broken")
    tables.publish(candidate, OPERATOR, percent=50)
    skip_time(60)
    arms = {f"run-{n}": choose_arm(f"run-{n}", candidate.sha256, 50) for n in range(5)}
    for run_id, arm in arms.items():
        assert engine.run(deployed, {"value": 50}, run_id=run_id).status == (
            "failed" if arm == "canary" else "completed"
        )
    stable, canary = tables.compare().values()
    assert (stable.completion_rate, canary.completion_rate, stable.runs + canary.runs) == (1, 0, 5)
    assert (stable.labels, canary.labels) == ({"accept": stable.runs}, {"broken": canary.runs})
    assert 0 <= stable.median_seconds <= stable.p95_seconds
    assert tables.replay(candidate).changed == 5
    assert tables.rollback(OPERATOR)["canary"] is None


def test_canary_grows_and_is_promoted(local_engine):
    workflow = deploy(build_threshold_table(100))
    tables = LiveTables(local_engine.store, workflow)
    name = tables.publish(build_threshold_table(10), OPERATOR, percent=5)["canary"]["id"]
    assert tables.publish(build_threshold_table(10), OPERATOR, percent=25)["canary"]["id"] == name
    with pytest.raises(ConflictError, match="a canary is running"):
        tables.publish(build_threshold_table(20), OPERATOR)
    with pytest.raises(InvalidInputError, match="percent"):
        tables.publish(build_threshold_table(10), OPERATOR, percent=float("nan"))
    tables.promote(OPERATOR)
    assert {label(local_engine, workflow) for _ in range(10)} == {"inspect"}


def test_canary_split_is_stable_and_proportional():
    few, more = (
        {n for n in range(5000) if choose_arm(f"run-{n}", "c", share) == "canary"} for share in (10, 30)
    )
    assert few < more
    assert 440 < len(few) < 560


def test_live_table_table_larger_than_a_document_is_stored_in_chunks(engine):
    rng = random.Random(1)
    table = build_table(
        ("inspect", ("extra.key", "in", [rng.randbytes(400).hex() for _ in range(1000)])), default="accept"
    )
    LiveTables(engine.store, deployed).publish(table, OPERATOR)
    assert live_table.fetch_table(engine.store, table.sha256).sha256 == table.sha256
    assert len(engine.store.list_documents(live_table.CONTENT)) > 4


def test_concurrent_publishes_are_recorded_or_conflict(local_engine):
    tables = LiveTables(local_engine.store, deployed)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda limit: tables.publish(build_threshold_table(limit), OPERATOR), range(8)))
    assert sorted(event["number"] for event in tables.history()) == list(range(1, 9))
    with pytest.raises(ConflictError, match="does not match the active table"):
        tables.publish(build_threshold_table(9), OPERATOR, replacing=build_threshold_table(100).sha256)


def test_publish_requires_a_router_name_if_ambiguous(local_engine):
    workflow = deploy(
        build_threshold_table(1),
        {"accept": accept, "inspect": Router(build_threshold_table(2), ROUTES, name="inner")},
    )
    with pytest.raises(InvalidInputError, match="route, route/inspect/inner"):
        LiveTables(local_engine.store, workflow)
    assert LiveTables(local_engine.store, workflow, "inner").table().sha256 == build_threshold_table(2).sha256


def test_change_with_an_outdated_revision_is_rejected(local_engine):
    tables = LiveTables(local_engine.store, deploy(build_threshold_table(100)))
    revision = tables.publish(build_threshold_table(10), OPERATOR, percent=5)["revision"]
    tables.rollback(OPERATOR, revision=revision)
    status = tables.publish(
        build_threshold_table(20), OPERATOR, percent=5
    )  # the table in force is the same throughout

    for change in (
        partial(tables.promote, OPERATOR),
        partial(tables.rollback, OPERATOR),
        partial(tables.rollback, OPERATOR, to="deployed"),
        partial(tables.publish, build_threshold_table(20), OPERATOR),
    ):
        with pytest.raises(ConflictError, match=f"changed since revision {revision}"):
            change(revision=revision)
    assert tables.status()["revision"] == status["revision"]
    assert tables.promote(OPERATOR, revision=status["revision"])["table"] == build_threshold_table(20).sha256


def test_deploy_of_another_table_changes_the_revision(local_engine):
    revision = LiveTables(local_engine.store, deploy(build_threshold_table(100))).status()["revision"]
    with pytest.raises(ConflictError, match="changed since revision"):
        LiveTables(local_engine.store, deploy(build_threshold_table(200))).publish(
            build_threshold_table(10), OPERATOR, revision=revision
        )


class Shipment(BaseModel):
    weight: Decimal = Field(gt=0, alias="weightKg")
    country: Annotated[str, AfterValidator(str.upper)] = "DE"


def ship_abroad(shipment: Shipment) -> str:
    return "abroad"


def ship_domestic(shipment: Shipment) -> str:
    return "domestic"


def test_try_input_agrees_with_a_run(engine):
    table = build_table(("domestic", ("country", "eq", "DE"), ("weight", "lt", 30)), default="abroad")
    workflow = Workflow("shipments", Router(table, {"domestic": ship_domestic, "abroad": ship_abroad}))

    def try_input(value):
        return engine.call_tables("shipments", "try_input", {"input": value}, OPERATOR)["label"]

    for value, expected in (
        ({"weightKg": "5"}, "domestic"),
        ({"weightKg": 5, "country": "de"}, "domestic"),
        ({"weightKg": 5, "country": "fr"}, "abroad"),
    ):
        assert (engine.run(workflow, value).output, try_input(value)) == (expected, expected)
    for value in ({"weightKg": -1}, {"country": "DE"}):
        with pytest.raises(InvalidInputError) as run_error:
            engine.run(workflow, value)
        with pytest.raises(InvalidInputError) as trial_error:
            try_input(value)
        assert str(trial_error.value) == str(run_error.value)
