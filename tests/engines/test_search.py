import json
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, SecretStr

from handrail import Actor, Sensitive, Workflow, WorkflowContext, workflow
from handrail.engines import retention, search
from handrail.errors import ConflictError, DefinitionError, InvalidInputError, LimitExceededError, StoreError
from handrail.journal.records import ROOT
from handrail.runtime import search_index
from handrail.testing import skip_time
from tests.support.cli import invoke
from tests.support.shop_orders import Customer, Order, build_order, indexed, reviewed, signed, unindexed


def find_ids(engine, text, **filters):
    return [run.id for run in engine.runs(search=text, **filters)]


def test_search_finds_declared_fields_by_word_prefix_in_any_case(engine, monkeypatch):
    monkeypatch.setattr(search, "SCAN_SIZE", 1)
    engine.run(indexed, build_order("ORD-1042", "Große Straße GmbH", note="fragile"), run_id="a")
    engine.run(indexed, build_order("ORD-1043", "Acme 100%_", quantity=500), run_id="b")
    engine.run(indexed, build_order("ORD-7", "ACME Corp"), run_id="c")

    expected = {
        "acme": ["c", "b"], "GROSSE  strasse": ["a"], "gmb": ["a"], "1042": ["a"], "ord-104": ["b", "a"],
        "100%_": ["b"], "%": [], "fragile": [], "GB29": [], "b": ["b"],
    }  # fmt: skip
    assert {text: find_ids(engine, text) for text in expected} == expected
    assert find_ids(engine, "acme", status="failed") == ["b"]
    assert find_ids(engine, "acme", workflow="unindexed") == []
    [first] = engine.runs(search="ord", limit=1)
    assert find_ids(engine, "ord", before=first.page_key) == ["b", "a"]
    assert engine.runs(search="acme", workflow="indexed").scan.is_complete


@pytest.mark.parametrize("definition", [indexed, unindexed])
def test_search_ignores_the_case_of_turkish_letters(local_engine, definition):
    local_engine.run(definition, build_order("1", "\u0130pek Y\u0131lmaz"), run_id="a")
    for text in ("ipek", "\u0130PEK", "YILMAZ", "y\u0131lmaz"):
        assert find_ids(local_engine, text) == ["a"]


def test_search_scans_recent_inputs_and_reports_how_far(engine, monkeypatch):
    for run_id in "xyz":
        engine.run(unindexed, build_order(run_id * 3, note="Very Fragile"), run_id=run_id)
    found = engine.runs(search="RAGIL")
    assert ([run.id for run in found], found.scan.is_complete) == (["z", "y", "x"], True)
    assert [find_ids(engine, text) for text in ("GB29", "****", "customer")] == [[], [], []]

    monkeypatch.setattr(search, "SCAN_SIZE", 2)
    found = engine.runs(search="fragile")
    assert [run.id for run in found] == ["z", "y"]
    assert found.scan == search.SearchScan(2, found[-1].created, is_complete=False)
    assert find_ids(engine, "x") == ["x"]  # by its id


def test_search_finds_runs_from_before_the_fields_were_declared(local_engine):
    local_engine.run(Workflow("indexed", unindexed.flow), build_order("1"), run_id="old")
    local_engine.run(indexed, build_order("2"), run_id="new")
    assert find_ids(local_engine, "acme", workflow="indexed") == ["new", "old"]


@pytest.mark.parametrize("scan_size", [1, 1000])
def test_task_search_uses_the_index_and_the_scan(engine, monkeypatch, scan_size):
    monkeypatch.setattr(search, "SCAN_SIZE", scan_size)
    engine.run(signed, build_order("1", "Globex"), run_id="a")
    engine.run(reviewed, build_order("2", "Initech"), run_id="b")
    engine.run(reviewed, build_order("3", "Globex"), run_id="c")
    engine.run(indexed, build_order("4", "Globex"), run_id="d")

    assert [task.run_id for task in engine.tasks(search="GLOBEX", workflow="reviewed")] == ["c"]
    assert [task.run_id for task in engine.tasks(search="lobe", workflow="signed")] == ["a"]
    assert engine.tasks(search="initech").scan.is_complete == (scan_size > 1)


def test_erasure_and_pruning_remove_search_entries(engine):
    engine.run(indexed, build_order("1", "Erased Ltd"), run_id="erased")
    engine.run(indexed, build_order("2", "Pruned Ltd"), run_id="pruned")
    engine.erase("erased")
    with pytest.raises(ConflictError):
        engine.run(indexed, build_order("1", "Erased Ltd"), run_id="erased")
    with pytest.raises(ConflictError):
        engine.run(indexed, build_order("2", "Other Ltd"), run_id="pruned")
    assert [entry.run_id for entry in engine.store.find_search_entries("ltd", 10)] == ["pruned"]

    skip_time(100)
    retention.prune_runs(engine.store, retention.list_expired_runs(engine.store, 10), Actor("admin"))
    assert engine.store.find_search_entries("ltd", 10) == []


def test_indexing_that_races_with_erasure_leaves_nothing_in_the_file(local_engine):
    store = local_engine.store
    local_engine.run(indexed, build_order("1", "Zyxwv Ltd"), run_id="a")
    first = store.get_record("a", ROOT, 0)
    local_engine.erase("a")
    assert b"zyxwv" not in store.path.read_bytes().lower()

    search_index.index_run(store, first)
    assert store.find_search_entries("zyxwv", 10) == []


def test_recovery_indexes_a_run_whose_start_was_interrupted(local_engine, monkeypatch):
    def fail(entries):
        raise StoreError("disk full")

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(local_engine.store, "put_search_entries", fail) or local_engine.run(
            indexed, build_order("1"), run_id="a"
        )
    local_engine.resume("a")
    assert find_ids(local_engine, "acme") == ["a"]


def test_fork_is_indexed_by_its_own_input(local_engine):
    local_engine.run(indexed, build_order("1"), run_id="a")
    local_engine.fork("a", "reserve", value=build_order("1", "Globex"), new_id="b")
    assert [find_ids(local_engine, text) for text in ("acme", "globex")] == [["a"], ["b"]]


def test_durable_function_indexes_each_item_of_a_list(local_engine):
    @workflow(search_fields=["name"])
    async def count_customers(customers: list[Customer], ctx: WorkflowContext) -> int:
        return len(customers)

    local_engine.run(count_customers, [{"name": "Ann"}, {"name": "Bob"}], run_id="a")
    assert [entry.run_id for entry in local_engine.store.find_search_entries("bob", 10)] == ["a"]


@dataclass
class Patient:
    name: Sensitive[str] | None
    token: SecretStr


class Visit(BaseModel):
    patient: Patient
    payer: Sensitive[Customer]
    order: Order


@pytest.mark.parametrize(
    ("search_fields", "expected"),
    [
        *(
            ([path], "it is Sensitive")
            for path in ("patient.name", "patient.token", "payer.name", "order.customer.iban")
        ),
        (["order.customer.nmae"], 'Did you mean "name"'),
        (["order.order_id.x"], 'str has no field "x"'),
        (["order."], "a name is empty"),
        ("order", "a list of names"),
    ],
)
def test_workflow_rejects_invalid_search_fields(search_fields, expected):
    def register_visit(visit: Visit) -> None: ...

    with pytest.raises(DefinitionError, match=expected):
        Workflow("visits", register_visit, search_fields=search_fields)


def test_search_rejects_blank_long_and_too_broad_queries(local_engine, monkeypatch):
    with pytest.raises(InvalidInputError, match="blank"):
        local_engine.runs(search=" ")
    with pytest.raises(LimitExceededError, match="200"):
        local_engine.tasks(search="x" * 201)
    monkeypatch.setattr(search, "MAX_INDEX_MATCHES", 1)
    local_engine.run(indexed, build_order("acme-1"))
    with pytest.raises(LimitExceededError, match="more of the text"):
        local_engine.runs(search="acme")


def test_cli_searches_runs_and_tasks(local_engine, monkeypatch):
    local_engine.run(reviewed, build_order("1", "Globex"), run_id="a")
    local_engine.run(unindexed, build_order("2", "Initech", quantity=500), run_id="b")
    store = ("--store", local_engine.store.path)

    listed = invoke("runs", "--search", "initech", *store).out
    assert "customer.name=Initech" in listed
    assert "ValueError in reserve: only 100 in stock for ********" in listed
    assert "GB29" not in listed + json.dumps(invoke("runs", "--json", *store).json)
    assert [task["run_id"] for task in invoke("tasks", "--search", "glob", "--json", *store).json] == ["a"]
    monkeypatch.setattr(search, "SCAN_SIZE", 1)
    assert "Searched the inputs of 1 run" in invoke("runs", "--search", "x", *store).err
    assert "Globex" in invoke("tasks", *store).out


def test_cli_prints_how_to_search_older_runs(local_engine, monkeypatch):
    for number in range(4):
        local_engine.run(unindexed, build_order("1", f"Customer {number}"), run_id=f"r{number}")
    monkeypatch.setattr(search, "SCAN_SIZE", 3)
    command = ("runs", "--search", "customer 0", "--store", local_engine.store.path)
    first = invoke(*command)
    assert "No runs" in first.out
    assert [run["id"] for run in invoke(*command, "--json", *first.err.split()[-2:]).json] == ["r0"]


def test_search_with_a_rare_status_looks_up_only_runs_with_that_status(local_engine, monkeypatch):
    local_engine.run(indexed, build_order("1", "Acme", quantity=500), run_id="failed")
    for _ in range(60):
        local_engine.run(indexed, build_order("2", "Acme"))
    looked_up, list_lanes = [], local_engine.store.list_lanes
    monkeypatch.setattr(local_engine.store, "list_lanes", lambda id: looked_up.append(id) or list_lanes(id))
    assert [run.id for run in local_engine.runs(search="acme", status="failed")] == ["failed"]
    assert set(looked_up) == {"acme", "failed"}  # the query may be a run id
    assert len(local_engine.runs(search="acme", status="completed", limit=100)) == 60
