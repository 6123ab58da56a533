import pytest

from handrail import StateMachine
from tests.support.cli import PROJECT, invoke

pytestmark = pytest.mark.usefixtures("stock")

INPUTS = PROJECT / "statemachines" / "inputs"


@pytest.fixture
def cli(tmp_path):
    return lambda *arguments: invoke(*arguments, "--store", tmp_path / "runs.db")


def test_approve_command_applies_edits(cli):
    assert cli("run", "orders", INPUTS / "orders_large.json", "--id", "big").code == 3
    [task] = cli("tasks", "--json").json
    assert (task["run_id"], task["data"]["goods"]) == ("big", "45120.00")
    assert cli("tasks", "--as", "manager-3", "--role", "clerk", "--json").json == []
    assert f"handrail approve|reject {task['id']}" in cli("tasks", task["id"]).out
    assert cli("approve", task["id"], "--as", "manager-3", "--role", "clerk").code == 2

    done = cli(
        "approve", task["id"], "--as", "manager-1", "--role", "manager", "--edits", '{"fees": 9.50}', "--json"
    )

    assert (done.code, done.json["output"]["total"], done.json["output"]["approved_by"]) == (
        0,
        "45129.50",
        "manager-1",
    )
    assert cli("reject", task["id"], "--as", "manager-2", "--role", "manager").code == 2
    fork = cli("fork", "big", "--from", "book", "--value", '{"sku": "P-40", "goods": 1}', "--json")
    assert (fork.code, fork.json["status"]) == (3, "waiting")
    [task] = cli("tasks", "--json").json
    declined = cli(
        "reject", task["id"], "--reason", "a typo", "--as", "manager-2", "--role", "manager", "--json"
    )
    assert (declined.code, declined.json["output"]) == (0, {"sku": "P-40", "reason": "a typo"})


def test_entity_commands_move_count_and_audit(cli, tmp_path):
    cli("run", "prescription", INPUTS / "prescription.json", "--id", "rx")
    assert cli("send", "rx", "--as", "doctor-1", "--role", "nurse", "--json").json == []
    refused = cli("send", "rx", "dispense", "--as", "pharmacist-1", "--role", "pharmacist")
    assert (refused.code, "Legal now: review, cancel" in refused.err) == (2, True)
    assert cli("send", "rx", "review", "--as", "doctor-1", "--role", "doctor").code == 0
    assert [(c["state"], c["count"]) for c in cli("states", "--json").json] == [("reviewed", 1)]
    assert "rx" in cli("states", "prescription", "reviewed").out
    final = cli("send", "rx", "cancel", "--as", "doctor-1", "--role", "doctor", "--json").json["final_hash"]

    assert "refused: illegal_event" in cli("audit", "show", "rx").out
    assert cli("audit", "verify", "rx", "--hash", final).code == 0
    assert cli("audit", "verify", "rx", "--hash", "0" * 64).code == 1
    for form in ("jsonl", "csv"):
        (tmp_path / "piped").write_text(cli("audit", "export", "rx", "--format", form).out)
        assert cli("audit", "verify", tmp_path / "piped").code == 0
    (tmp_path / "piped").write_text(cli("audit", "export", "rx", "--json").out)
    assert cli("audit", "verify", tmp_path / "piped").code == 0
    trail = tmp_path / "trail.csv"
    cli("audit", "export", "rx", "-o", trail)
    trail.write_text(trail.read_text().replace(",doctor-1,", ",someone,", 1))
    verdict = cli("audit", "verify", trail, "--json")
    assert (verdict.code, verdict.json["finding"]["seq"]) == (1, 3)


def test_answer_command_completes_an_escalated_step(cli, tmp_path):
    (tmp_path / "unsure_flow.py").write_text(
        "from handrail import Workflow\nfrom handrail.errors import NeedsHumanError\n"
        "def guess(nothing: None) -> int:\n    raise NeedsHumanError('no idea')\n"
        "flow = Workflow('unsure', guess)\n"
    )

    def get_first_task_id():
        return cli("tasks", "--json").json[0]["id"]

    cli("run", tmp_path / "unsure_flow.py")
    assert cli("answer", "retry", get_first_task_id(), "--json").json["status"] == "needs_human"
    assert cli("answer", "supply", get_first_task_id(), "42", "--json").json["output"] == 42
    cli("run", tmp_path / "unsure_flow.py")
    assert cli("answer", "fail", get_first_task_id(), "--json").json["status"] == "failed"


def test_generated_stubs_complete_the_state_machine(cli, tmp_path):
    file = PROJECT / "tests/patterns/state_machine/purchase.yaml"
    stubs, names = cli("stubs", file, "--json").json, {}
    exec(stubs["code"], names)

    assert (stubs["guards"], sorted(stubs["actions"])) == (
        ["funded"],
        ["add", "note_entry", "note_event", "note_exit"],
    )
    StateMachine.load(file, guards=[names["funded"]], actions=[names[name] for name in stubs["actions"]])
    assert cli("stubs", "prescription", "--json").json["code"] == ""


def test_verify_prefers_a_run_to_a_file_of_the_same_name(cli, tmp_path, monkeypatch):
    cli("run", "orders", INPUTS / "orders.json", "--id", "notes")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("not an export")
    assert cli("audit", "verify", "notes").code == 0


def test_graph_draws_a_machine_without_its_code(cli):
    chart = cli("graph", PROJECT / "tests/patterns/state_machine/purchase.yaml", "--json").json["mermaid"]
    assert "s1 --> s3: lapse (timer)" in chart
