import json
import os

import pytest

from handrail import Actor
from handrail.runtime.plan import Signal
from handrail.testing import ScriptedModel, tool_call, use_model
from statemachines.inspection import inspection
from tests.support import PROJECT_ROOT

ALARM = json.loads((PROJECT_ROOT / "statemachines/inputs/inspection.json").read_text())
APPROVAL = Signal("approve", Actor("supervisor-1", ("supervisor",)))


def test_inspection_shuts_down_a_machine_after_approval(engine):
    model = ScriptedModel(
        [tool_call("read_sensors", machine="pump-2"), tool_call("past_repairs", machine="pump-2")],
        tool_call("shut_down", machine="pump-2", reason="overheating"),
        {"condition": "over_limit", "summary": "Stopped for a hot bearing."},
    )
    with use_model(model):
        [task] = engine.tasks(run_id=engine.run(inspection, ALARM).id)
        assert task.data == {"machine": "pump-2", "reason": "overheating"}
        assert engine.answer(task.id, APPROVAL).output.condition == "over_limit"
    assert "93.5" in model.requests[-1].text
    assert "pump-2 is stopped" in model.requests[-1].text


@pytest.mark.skipif("HANDRAIL_TEST_MODEL_URL" not in os.environ, reason="needs a real model")
def test_inspection_works_with_a_real_model(local_engine, monkeypatch):
    monkeypatch.setenv("HANDRAIL_MODEL", "openai:local")
    monkeypatch.setenv("OPENAI_BASE_URL", os.environ["HANDRAIL_TEST_MODEL_URL"])
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    run = local_engine.run(inspection, ALARM)
    while run.status == "waiting":
        run = local_engine.answer(local_engine.tasks(run_id=run.id)[0].id, APPROVAL)
    assert run.status == "completed", run.error
    assert any("read_sensors" in record.info.get("tools", ()) for record in local_engine.journal(run.id))
