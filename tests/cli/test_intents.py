import json

import pytest

from handrail.definition.discovery import find_workflow
from handrail.testing.models import ScriptedModel, use_model
from statemachines.support import support
from tests.support import PROJECT_ROOT
from tests.support.cli import invoke
from tests.support.intents import build_verdict, get_last_decision

SUPPORT = f"{PROJECT_ROOT}/statemachines/support.py:support"


def test_support_runs_without_an_embedder_or_a_model(engine):
    sample = json.loads((PROJECT_ROOT / "statemachines/inputs/support.json").read_text())
    assert engine.run(support, sample).output.team == "deliveries"
    assert engine.run(support, {"customer": "C-1", "text": "Nice shop!"}).output.team == "front desk"


def test_intents_commands_label_and_export_a_queued_text(local_engine, tmp_path):
    def invoke_intents(*arguments):
        return invoke("intents", *arguments, "--store", str(tmp_path / "runs.db"))

    local_engine.run(support, {"customer": "C-1", "text": "Can't get past the first screen"})
    assert "support.topic" in invoke_intents("queue").out
    [waiting] = invoke_intents("queue", "support.topic", "--json").json
    assert invoke_intents("export", "support.topic", str(tmp_path / "new.yaml")).code == 2
    assert invoke_intents("label", "support.topic", waiting["id"], "account_access").code == 0
    assert invoke_intents("export", "support.topic", str(tmp_path / "new.yaml")).code == 0
    assert (tmp_path / "new.yaml").read_text() == '"account_access":\n- "Can\'t get past the first screen"\n'
    assert invoke_intents("dismiss", "support.topic", waiting["id"]).code == 0
    assert 'Did you mean "support.topic"' in invoke_intents("queue", "support.topics").err


def test_evaluate_reports_tiers_and_confusions(tmp_path):
    file = tmp_path / "labelled.csv"
    file.write_text(
        "text,label\nI cannot log in,account_access\nask the model,billing\na refund,return_item\n"
        "refund the extra fee,billing\nhello,other\n"
    )
    with use_model(
        ScriptedModel(lambda request: build_verdict("billing" if "ask the" in request.text else None))
    ):
        result = invoke("intents", "evaluate", SUPPORT, str(file), "--json").json
        assert "60.0% answered" in invoke("intents", "evaluate", SUPPORT, str(file), "--no-model").out
    assert (result["accuracy"], result["coverage"], result["precision"]) == (0.8, 0.8, 0.75)
    assert [tier["answered"] for tier in result["tiers"].values()] == [1, 0, 1, 2, 1]
    assert result["tiers"]["keywords"]["precision"] == 0.5
    assert [(c["expected"], c["got"]) for c in result["confusions"]] == [("billing", "return_item")]
    assert result["off_topic"] == {"other": 1}


def test_evaluate_tries_a_file_of_examples_at_each_threshold(local_model, tmp_path):
    (tmp_path / "cases.yaml").write_text("billing: [billed two times]\nreturn_item: [the mug came cracked]")
    examples = str(PROJECT_ROOT / "statemachines/support_examples.yaml")
    result = invoke("intents", "evaluate", examples, str(tmp_path / "cases.yaml"), "--json").json
    assert result["accuracy"] == 1
    assert result["thresholds"]["0.8"] == result["tiers"]["classifier"]


def test_canary_compares_two_routers(local_engine, tmp_path):
    (tmp_path / "trial.py").write_text(
        "from handrail import Workflow\n"
        "from tests.support.intents import build_intent_router\n"
        "plain = build_intent_router(labels=['billing', 'delivery'], default=None)\n"
        "trial = Workflow('trial', plain.with_canary(30, keywords={'billing': ['refund']}))\n"
    )
    workflow = f"{tmp_path}/trial.py:trial"
    runs = [local_engine.run(find_workflow(workflow), "a refund", run_id=f"r{n}") for n in range(60)]
    canaries = sum(get_last_decision(local_engine, run)["arm"] == "canary" for run in runs)
    arms = invoke("intents", "canary", workflow, "--store", str(tmp_path / "runs.db"), "--json").json
    assert canaries == pytest.approx(18, abs=10)
    assert (arms["canary"]["runs"], arms["canary"]["completion_rate"]) == (canaries, 1)
    assert (arms["stable"]["runs"], arms["stable"]["completion_rate"]) == (60 - canaries, 0)


def test_intents_commands_publish_and_roll_back_labels(local_engine, tmp_path):
    def invoke_intents(*arguments):
        return invoke("intents", *arguments, "--store", str(tmp_path / "runs.db"))

    for _ in range(2):
        local_engine.run(support, {"customer": "C-1", "text": "Gift vouchers?"})
    [queued] = invoke_intents("queue", "support.topic", "--json").json
    assert queued["count"] == 2
    invoke_intents("label", "support.topic", queued["id"], "billing")
    invoke_intents("dismiss", "support.topic", queued["id"])
    assert "Gift vouchers?" in invoke_intents("queue", "support.topic", "--dismissed").out
    assert "have every label" in invoke_intents("review", SUPPORT).out
    invoke_intents("restore", "support.topic", queued["id"])
    assert "0 of 2 recent texts" in invoke_intents("review", SUPPORT).out  # both follow the label already
    assert "A canary sends 99.99%" in invoke_intents("publish", SUPPORT, "--canary", "99.99").out
    local_engine.run(support, {"customer": "C-1", "text": "Nice shop!"}, run_id="during-canary")
    assert "1 completed" in invoke_intents("status", SUPPORT).out
    assert "published over" in invoke_intents("promote", SUPPORT).out
    assert "as deployed" in invoke_intents("rollback", SUPPORT).out
    assert len(invoke_intents("history", SUPPORT, "--json").json) == 3
