"""The API records each reveal under the caller's identity."""

from tests.api.clients import start_waiting_run


def test_reveal_by_a_request_is_recorded_with_its_caller(api):
    task = start_waiting_run(api)
    api.get("/runs/big/journal", data=1)
    api.get("/runs/big", reveal=1)
    api.get(task, reveal=1)
    api.get("/runs/big/journal", reveal=1, data=1)

    started, *rows = api.get("/runs/big/audit", data=1).json["items"]

    reveals = [row for row in rows if row["kind"] == "revealed"]
    assert [row["details"]["subject"] for row in reveals] == ["run", "task", "journal", "export"]
    assert {(row["actor"], row["ip"]) for row in reveals} == {(started["actor"], started["ip"])}
