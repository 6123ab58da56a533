import json

import pytest

from handrail.testing.models import ScriptedModel, use_model
from statemachines.company_watch import company_watch
from tests.support import PROJECT_ROOT

DOSSIER = json.loads((PROJECT_ROOT / "statemachines/inputs/company_watch.json").read_text())
VERDICT = {"value": {"outlook": "growing"}, "account": "The open roles were filled.", "confidence": 0.8}


def test_company_watch_reconciles_sources_and_fills_a_failed_one_from_history(engine):
    with use_model(ScriptedModel({"outlook": "growing"}, VERDICT, {"outlook": "not mentioned"})):
        first = engine.run(company_watch, DOSSIER).output
        second = engine.run(company_watch, {**DOSSIER, "open_roles_by_month": []}).output

    assert (first.status, first.value.outlook, first.value.staff) == ("complete", "growing", 410)
    assert first.value.revenue_millions == pytest.approx((120 * 0.475 + 126 * 0.75) / (0.475 + 0.75))
    assert first.verification.dissenting == ["hiring"]
    assert (second.status, second.readings["hiring"].origin) == ("degraded", "history")
    assert (second.findings["outlook"].supporting, second.verification) == (["filings", "market"], None)
