"""Paging, filters and row details of the lists, and the responses about a damaged run."""

import sqlite3
from contextlib import closing

import pytest

from handrail import Chain, Workflow, step
from tests.api.clients import start_waiting_run
from tests.support.shop_orders import build_order, reviewed, signed


def list_pages(api, path, **query):
    pages = [api.get(path, **query).json]
    while pages[-1]["next"]:
        pages.append(api.get(path, **query, cursor=pages[-1]["next"]).json)
    return [[item["run_id"] for item in page["items"]] for page in pages]


def test_stays_page_to_the_end(api):
    for run_id in "abc":
        api.post("/workflows/parcels/runs", {}, id=run_id, wait=20)
    [state] = api.get("/workflows/parcels/states").json["items"]
    assert list_pages(api, "/workflows/parcels/stays", state=state["state"], limit=2) == [["a", "b"], ["c"]]


def test_tasks_filter_sort_and_page_to_the_end(local_api, server):
    for run_id in "cab":
        server.engine.run(reviewed, build_order(run_id, f"Customer {run_id}x"), run_id=run_id)
    server.engine.run(signed, build_order("d"), run_id="d")

    def list_tasks(**query):
        return list_pages(local_api, "/tasks", mine=False, limit=2, **query)

    assert list_tasks() == [["a", "b"], ["c", "d"]]
    assert list_tasks(order="oldest") == [["c", "a"], ["b", "d"]]
    assert list_tasks(order="newest", approval="review") == [["b", "a"], ["c"]]
    assert list_tasks(search="CUSTOMER") == [["a", "b"], ["c"]]
    assert (list_tasks(workflow="signed"), list_tasks(kind="needs_human")) == ([["d"]], [[]])

    page = local_api.get("/tasks", mine=False, limit=2).json
    assert page["items"][0]["fields"] == {"customer.name": "Customer ax", "order_id": "a"}
    server.engine.cancel("a")
    server.engine.cancel("b")
    assert list_pages(local_api, "/tasks", mine=False, cursor=page["next"]) == [["c", "d"]]


def test_search_and_stats_omit_workflows_that_the_caller_may_not_read(api):
    start_waiting_run(api)
    courier = api.as_user("courier-1", "courier")
    [run] = api.get("/runs", search="big", details=True).json["items"]
    assert run["details"]["fields"]
    assert api.get("/stats", interval=3600).json["workflows"][0]["volume"][0]["statuses"] == {"waiting": 1}
    assert courier.get("/runs", search="big").json["items"] == []
    assert courier.get("/stats").json == {"runs": 0, "more": False, "since": None, "workflows": []}


def test_run_details_read_a_long_journal_once(local_engine, monkeypatch):
    @step
    def increment(number: int) -> int:
        return number + 1

    local_engine.run(Workflow("long", Chain(*[increment] * 40)), 1)
    [expected], records, read = local_engine.runs(details=True), [], local_engine.store.read

    def record_reads(*args, **kwargs):
        for record in read(*args, **kwargs):
            records.append(record)
            yield record

    monkeypatch.setattr(local_engine.store, "read", record_reads)
    assert local_engine.runs(details=True) == [expected]
    assert [record.seq for record in records] == [40, 0]


@pytest.mark.parametrize("aggregate", ["min", "max"])
@pytest.mark.parametrize("header", ["replace(header, '\"at\":1', '\"at\":2')", "'garbage'"])
def test_damaged_record_is_named_and_hides_no_other_run(local_api, server, aggregate, header):
    start_waiting_run(local_api)
    with closing(sqlite3.connect(server.engine.store.path)) as store, store:
        [(seq,)] = store.execute(f"SELECT {aggregate}(seq) FROM journal WHERE lane = ''")
        store.execute(f"UPDATE journal SET header = {header} WHERE seq = ?", [seq])

    problem = local_api.get("/runs/big")
    assert (problem.status, problem.json["cause"]) == (409, "damaged")
    assert f"record {seq} of run" in problem.json["detail"]
    assert local_api.get("/runs/big/audit/verification").json["finding"]["seq"] == seq
    assert local_api.get("/runs", details=True).json["items"][0]["details"]["is_damaged"]
    paths = ("/runs/big/audit", "/tasks", "/stats")
    assert [local_api.get(path).status for path in paths] == [200, 200, 200]
    assert local_api.get("/runs", search="x").status == 200
    stranger = local_api.as_user("courier-1", "courier")
    assert [stranger.get(path).status for path in ("/runs/big", "/runs/big/audit")] == [404, 404]


@pytest.mark.aws
def test_damaged_dynamodb_item_fails_verification(aws_api, aws_engine):
    start_waiting_run(aws_api)
    journal = aws_engine.store.journal
    *_, item = journal.query("#lane = :lane", lane="big|")
    journal.put(item | {"hash": bytes(32)})

    assert aws_api.get("/runs/big").json["cause"] == "damaged"
    assert aws_api.get("/runs/big/audit/verification").json["finding"]["seq"] == item["seq"]
