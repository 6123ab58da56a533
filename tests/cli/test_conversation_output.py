from handrail.models.base import ModelError
from tests.support import PROJECT_ROOT
from tests.support.cli import invoke


def test_run_and_send_print_the_reply_or_the_turns_error(tmp_path, monkeypatch, model):
    monkeypatch.chdir(PROJECT_ROOT)
    monkeypatch.setenv("HANDRAIL_STORE", str(tmp_path / "runs.db"))
    model.add("It is in Leeds.", ModelError("rejected", "bad key"))

    first = invoke("run", "helpdesk", "statemachines/inputs/helpdesk.json", "--id", "c-1")
    second = invoke("send", "c-1", "message", "--payload", '"Thanks"')

    assert "general: It is in Leeds." in first.out
    assert "The turn failed: ModelError" in second.out
    assert "bad key" in second.out
