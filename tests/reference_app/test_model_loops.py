import json
import os
from datetime import date
from decimal import Decimal

import pytest

from functions.contract_review import Contract, check_contract
from handrail.testing.models import ScriptedModel, use_model
from statemachines.contract_review import contract_review
from statemachines.trip_planner import trip_planner
from statemachines.white_paper import white_paper
from tests.support import PROJECT_ROOT


def load_sample(name):
    return json.loads((PROJECT_ROOT / "statemachines/inputs" / f"{name}.json").read_text())


def assert_repaired(contract):
    assert check_contract(contract) == []
    assert contract.clauses[2].penalty_rate is not None
    contract.starts, contract.clauses[2].penalty_rate = date(2027, 2, 15), Decimal("0.5")
    assert contract == Contract(**load_sample("contract_review"))


def test_contract_review_completes_with_a_scripted_model(engine):
    with use_model(ScriptedModel({"starts": "2027-03-01", "clauses[2].penalty_rate": 0.3})):
        assert_repaired(engine.run(contract_review, load_sample("contract_review")).output)


@pytest.mark.skipif("HANDRAIL_TEST_MODEL_URL" not in os.environ, reason="needs a real model")
def test_contract_review_with_a_real_model(local_engine, monkeypatch):
    monkeypatch.setenv("HANDRAIL_MODEL", "openai:local")
    monkeypatch.setenv("OPENAI_BASE_URL", os.environ["HANDRAIL_TEST_MODEL_URL"])
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    assert_repaired(local_engine.run(contract_review, load_sample("contract_review")).output)


def test_white_paper_completes_with_a_scripted_model(engine):
    drafts = [
        "Pilot, costs, payback.",
        "Costs fell 45 percent in 12 sites.",
        "In 12 sites costs fell 31 percent.",
    ]
    with use_model(ScriptedModel(*({"text": text, "confidence": 0.95} for text in drafts))) as model:
        paper = engine.run(white_paper, load_sample("white_paper")).output
    assert (paper.stopped, paper.draft.text) == ("verified", drafts[2])
    assert "no source has the figure 45" in model.requests[2].text
    assert "- The pilot put heat pumps in 12 warehouses." in model.requests[2].text


def test_trip_planner_completes_with_a_scripted_model(engine):
    trip = engine.run(trip_planner, load_sample("trip_planner")).output
    assert (trip.transport.mode, trip.lodging.hotel) == ("coach", "Station Hotel")
    assert [outing.name for outing in trip.activities] == ["Old town walk", "Market tour"]


def test_trip_planner_escalates_similar_fares(engine):
    run = engine.run(trip_planner, {"city": "Porto", "nights": 2, "budget": 400})
    trip = engine.supply(engine.tasks(run_id=run.id)[0].id, "flight").output
    assert (trip.transport.price, trip.lodging.hotel, trip.activities) == (124, "Garden Guesthouse", None)
