"""A request that is retried with its Idempotency-Key takes effect once, and `send` cannot cancel."""

from functools import partial

import pytest

from handrail import Chain, Workflow, step
from handrail.api.access import PERMISSIONS, GrantHolder
from handrail.api.local import ServingEngine
from handrail.api.server import Server
from handrail.errors import StoreError
from handrail.runtime.lane import Lane
from tests.api import shop
from tests.api.clients import Client, TrustingGate, connect_over_http
from tests.support.actors import run_concurrently
from tests.support.swarms import Counting, build_census_workflow

KEY = {"idempotency-key": "retry-1"}


def test_fork_with_a_repeated_key_creates_one_run(api):
    api.post("/workflows/orders/runs", {"value": 5}, id="first", wait=20)
    fork = partial(api.post, "/runs/first/fork", headers=KEY, wait=20)

    created = fork({"step": "1", "value": {"value": 6, "card": "4111"}})
    repeated = fork({"value": {"card": "4111", "value": 6}, "step": "1"})

    assert (created.status, repeated.status, repeated.json["id"]) == (202, 202, created.json["id"])
    conflict = fork({"step": "1", "value": {"value": 7}})
    assert (conflict.status, "Idempotency-Key" in conflict.json["detail"]) == (409, True)
    assert fork({"step": "1", "id": "named"}).status == 422
    assert len(api.get("/runs").json["items"]) == 2


def test_concurrent_fork_requests_create_one_run(local_api):
    local_api.post("/workflows/orders/runs", {"value": 5}, id="first", wait=20)
    replies = run_concurrently(
        [partial(local_api.post, "/runs/first/fork", {"step": "book"}, headers=KEY)] * 6
    )
    assert {(reply.status, reply.json["id"]) for reply in replies} == {(202, replies[0].json["id"])}


def test_interrupted_fork_is_completed_by_its_retry(local_engine, monkeypatch):
    def increment(number: int) -> int:
        return number + 1

    steps = [step(increment, name=f"step_{index}") for index in range(210)]
    local_engine.run(Workflow("counting", Chain(*steps)), 0, run_id="first")

    def fail_write(*args, **kwargs):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(Lane, "write", fail_write)
        with pytest.raises(StoreError):
            local_engine.fork("first", "step_205", new_id="second")
    assert local_engine.get("second").status == "paused"
    assert local_engine.fork("first", "step_205", new_id="second").output == 210


def test_upload_with_a_repeated_key_stores_one_file(api):
    upload = partial(api.post, "/workflows/orders/files", headers=KEY, name="bill.pdf")
    assert upload(b"%PDF").json["id"] == upload(b"%PDF").json["id"]
    assert upload(b"%PDF-2").status == 409


def test_backfill_with_a_repeated_key_runs_one_round(tmp_path):
    workflow = build_census_workflow(Counting(broken=["apac"]), minimum=1)
    with (
        ServingEngine(tmp_path / "runs.db", [workflow]) as engine,
        Server(engine, authenticator=TrustingGate()) as server,
    ):
        api = Client(connect_over_http(server.url)).as_user("root", "admin")
        api.post("/workflows/census/runs", ["emea", "apac"], id="first", wait=20)
        backfill = partial(api.post, "/runs/first/backfill", wait=20)
        assert backfill(headers=KEY).json["id"] == backfill(headers=KEY).json["id"] != backfill().json["id"]


def test_send_permission_moves_an_entity_and_a_cancel_is_in_its_history(tmp_path):
    gate = TrustingGate([GrantHolder("admin", PERMISSIONS), GrantHolder("courier", ["send"])])
    with (
        ServingEngine(tmp_path / "runs.db", shop.WORKFLOWS) as engine,
        Server(engine, authenticator=gate) as server,
    ):
        admin = Client(connect_over_http(server.url)).as_user("root", "admin")
        courier = admin.as_user("courier-1", "courier")
        admin.post("/workflows/parcels/runs", {}, id="parcel", wait=20)

        assert courier.post("/runs/parcel/events", {"event": "ship"}, wait=20).json["state"] == "shipped"
        assert courier.post("/runs/parcel/cancel").status == 403
        admin.post("/runs/parcel/cancel")

        last = admin.get("/runs/parcel/audit").json["items"][-1]
        assert (last["from"], last["to"], last["actor"]) == ("shipped", "cancelled", "root")
