"""Every reference workflow that calls a model, on a server that enforces each provider's rules."""

import json
import sqlite3
from contextlib import closing

import pytest

from functions.claims import TABLES, policy_database
from handrail.testing import tool_call
from statemachines.claims import claims
from statemachines.company_watch import company_watch
from statemachines.contract_review import contract_review
from statemachines.inspection import inspection
from statemachines.sentiment import sentiment
from statemachines.support import support
from statemachines.white_paper import white_paper
from tests.support import PROJECT_ROOT
from tests.support.history import set_secret
from tests.support.providers.server import MODELS

DRAFTS = "Pilot, costs, payback.", "Costs fell 45 percent in 12 sites.", "In 12 sites costs fell 31 percent."
LOSS = {"happened": "2026-03-14", "items": [{"what": "repair", "cost": 600}], "total": 660}
SCRIPTS = [
    (claims, [LOSS, {"total": 600}]),
    (
        company_watch,
        [
            {"outlook": "growing"},
            {"value": {"outlook": "growing"}, "account": "The open roles were filled.", "confidence": 0.8},
        ],
    ),
    (contract_review, [{"starts": "2027-03-01", "clauses[2].penalty_rate": 0.3}]),
    (
        inspection,
        [
            [tool_call("read_sensors", machine="pump-2"), tool_call("past_repairs", machine="pump-2")],
            {"condition": "over_limit", "summary": "A bearing is hot."},
        ],
    ),
    (sentiment, [{"label": "positive", "theme": "the lid"}] * 3),
    (support, [{"label": "other", "confidence": 0.9}]),
    (white_paper, [{"text": text, "confidence": 0.95} for text in DRAFTS]),
]
INPUTS = {
    "support": {"customer": "C-1042", "text": "Zebras quietly juggle."}
}  # which no earlier tier decides


@pytest.fixture(autouse=True)
def _insurer(local_engine, monkeypatch):
    set_secret(local_engine, monkeypatch, "bank/api-key", "bank-key-for-tests")
    with closing(sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)) as connection:
        connection.executescript(TABLES)
        with policy_database.override(connection):
            yield


@pytest.mark.parametrize("name", MODELS)
def test_reference_workflows_complete_on_each_provider(local_engine, providers, monkeypatch, name):
    monkeypatch.setenv("HANDRAIL_MODEL", name)
    for workflow, script in SCRIPTS:
        providers.script = list(script)
        sample = json.loads((PROJECT_ROOT / f"statemachines/inputs/{workflow.name}.json").read_text())
        run = local_engine.run(workflow, INPUTS.get(workflow.name, sample))
        assert (workflow.name, run.status, run.error, providers.script) == (
            workflow.name,
            "completed",
            None,
            [],
        )
