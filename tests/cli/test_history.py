import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from handrail import Agent, LocalEngine, Workflow
from handrail.engines.timeline import build_timeline, compute_totals
from handrail.models.base import Reply
from handrail.testing.models import ScriptedModel
from tests.cli import shop
from tests.support.cli import invoke


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(run_id, workflow="orders", **order):
    Path("order.json").write_text(json.dumps(order))
    return invoke("run", f"{shop.__file__}:{workflow}", "order.json", "--id", run_id)


def test_runs_reports_a_missing_store():
    assert "There was no store at rnus.db" in invoke("tasks", "--store", "rnus.db").out


def test_runs_lists_the_newest_first_and_filters():
    assert invoke("runs").out == "No runs.\n"
    run("one", sku="A"), run("two", sku="bad"), run("three", "careful", sku="A")

    def list_runs(*options):
        return [found["id"] for found in invoke("runs", "--json", *options).json]

    assert list_runs() == ["three", "two", "one"]
    assert list_runs("--status", "failed") == ["two"]
    assert list_runs("--workflow", "shop", "--limit", 1) == ["two"]
    assert list_runs("--since", "2999-01-01") == []
    assert re.search(r"^two +shop +failed +\d{4}-", invoke("runs").out, re.MULTILINE)
    assert "raise --limit" in invoke("runs", "--limit", 2).err


def test_show_lists_each_attempt_with_its_duration():
    run("r", "retried")
    assert re.search(
        r"flaky +retry +[\d.]+ m?s +1 +error=ConnectionError\n.* flaky +done +[\d.]+ m?s +2",
        invoke("show", "r").out,
    )


def test_show_lists_tokens_and_cost_per_step(engine):
    model = ScriptedModel(
        Reply("many", input_tokens=100, output_tokens=5), Reply("7", input_tokens=130, output_tokens=1)
    )
    workflow = Workflow("asking", Agent("count", prompt="How many?", output=int, model=model))

    events = build_timeline(engine, engine.run(workflow, "sheep", run_id="r").id)

    [step] = [event for event in events if event["tokens"]]
    assert (step["tokens"], step["cost"], compute_totals(events)["tokens"]) == (236, None, 236)
    if isinstance(engine, LocalEngine):
        assert re.search(
            r"count.* done .* 236 +unpriced", invoke("show", "r", "--store", engine.store.path).out
        )


def test_show_prints_values_on_request_and_masks_private_ones():
    run("r", sku="A", price="7.25", card="4111")

    assert "7.25" not in invoke("show", "r").out
    full = invoke("show", "r", "--full").out
    assert '"price": "7.25"' in full
    assert '"4111"' not in full
    assert '"card": "4111"' in invoke("show", "r", "--full", "--reveal").out
    *_, last, reveal = invoke("show", "r", "--full", "--json").json["timeline"]
    assert reveal["kind"] == "revealed"
    assert (last["step"], last["input"]["card"], last["output"]) == ("total", "********", "A 14.50")


def test_show_prints_the_error_and_optionally_its_traceback():
    run("r", sku="bad")
    assert re.search(r'shop\.py:\d+: ValueError in step "check" \(position 1\)', invoke("show", "r").out)
    assert "raise ValueError" in invoke("show", "r", "--full").out


def dump_store():
    with closing(sqlite3.connect(".handrail/runs.db")) as database:
        return list(database.iterdump())


def test_replay_compares_with_the_record_and_changes_nothing(monkeypatch):
    run("r", sku="A", price=5)
    before = dump_store()

    unchanged = invoke("replay", "r", "total")
    assert (unchanged.code, "the same as recorded" in unchanged.out) == (0, True)
    monkeypatch.setenv("SHOP_FACTOR", "3")
    done = invoke("replay", "r", "total", "--json")

    assert (done.code, done.json["same"], done.json["input"]["sku"]) == (1, False, "A")
    assert (done.json["recorded"]["output"], done.json["output"]) == ("A 10", "A 15")
    assert dump_store() == before


def test_replay_tries_a_fix_and_leaves_the_run_failed(monkeypatch):
    run("r", sku="bad")
    assert invoke("replay", "r", "check").code == 1

    monkeypatch.setenv("SHOP_FIXED", "1")
    assert invoke("replay", "r", "check").code == 0
    assert invoke("show", "r", "--json").json["status"] == "failed"


def test_replay_rejects_an_unknown_step_and_a_once_step():
    run("r", "careful", sku="A")

    assert 'Did you mean "check"?' in invoke("replay", "r", "chek").err
    assert "--force" in invoke("replay", "r", "check").err
    assert invoke("replay", "r", "check", "--force").code == 0
