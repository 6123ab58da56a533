from pathlib import Path

from handrail.definition.discovery import find_workflow
from handrail.engines.aws import client
from tests.cli import shop
from tests.support.cli import invoke


def test_commands_work_on_a_deployed_stack(aws_engine, monkeypatch, tmp_path):
    workflow = f"{shop.__file__}:orders"
    aws_engine.deploy(find_workflow(workflow))
    monkeypatch.setattr(client, "connect", {"prod": aws_engine}.get)
    monkeypatch.chdir(tmp_path)
    Path("orders.csv").write_text("sku\nA\nbad\nA\n")

    def invoke_on_stack(*arguments):
        return invoke(*arguments, "--stack", "prod", "--json")

    rows = invoke_on_stack("run", workflow, "--each", "orders.csv").json_lines
    assert [row["output"] for row in rows] == ["A 2", None, "A 2"]
    assert all(row["skipped"] for row in invoke_on_stack("run", workflow, "--each", "orders.csv").json_lines)
    [failed] = invoke_on_stack("runs", "--status", "failed").json

    monkeypatch.setenv("SHOP_FIXED", "1")
    assert invoke_on_stack("replay", failed["id"], "check").json["output"]["sku"] == "bad"
    assert invoke_on_stack("resume", failed["id"]).json["output"] == "bad 2"
    assert invoke_on_stack("show", failed["id"]).json["totals"]["steps"] == 2
    assert not Path(".handrail").exists()
