import csv
import json
import shutil
import sqlite3
from contextlib import closing
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from handrail import Router, Workflow, evaluate
from handrail.definition.discovery import find_workflow
from handrail.engines.aws import client
from handrail.engines.local import resolve_store_path
from statemachines.triage import triage
from tests.support.cli import PROJECT, invoke

MARKUP = "<script>alert(1)</script> ]]> \x1b[2J my pin"
FLOW = """
from handrail import Router, Workflow, step
from pydantic import BaseModel

class Message(BaseModel):
    text: str

def make_step(team):
    return step(lambda message: f"{team}: {message.text}", name=team, input=Message, output=str, pure=True)

routes = {team: make_step(team) for team in ("cards", "general")}
flow = Workflow("sorting", Router("routes.csv", routes=routes, name="team"))
"""


@pytest.fixture
def write_project(tmp_path, monkeypatch):
    """`write_project(keyword)` returns a workflow that sends messages with that word to "cards"."""
    monkeypatch.chdir(tmp_path)

    def write_files(keyword):
        name = f"{tmp_path.name}_{keyword}"  # modules stay imported
        condition = f"{{field: text, operator: contains, value: {keyword}}}"
        rule = f"{{id: word, conditions: [{condition}], action: cards}}"
        (tmp_path / f"{name}.yaml").write_text(f"rules: [{rule}, {{id: rest, action: general}}]")
        (tmp_path / f"{name}.py").write_text(FLOW.replace("routes.csv", f"{name}.yaml"))
        return f"{name}.py:flow"

    for run_id, text in (("a", "my card"), ("b", MARKUP), ("c", "hello")):
        input_path = tmp_path / "input.json"
        input_path.write_text(json.dumps({"text": text}))
        assert invoke("run", write_files("card"), input_path, "--id", run_id).code == 0
    return write_files


def test_eval_exits_0_1_or_2(write_project):
    unchanged = invoke("eval", write_project("card"))
    assert (unchanged.code, unchanged.out.splitlines()[0]) == (0, "sorting: 3 case(s): 3 same.")
    assert "limited to 1,000,000 tokens" in unchanged.err

    changed = invoke("eval", write_project("my"), "--json")
    assert (changed.code, [case["id"] for case in changed.json["cases"]]) == (1, ["b"])
    shares = [
        next(iter(changed.json[side]["route_shares"].values()))["cards"] for side in ("before", "after")
    ]
    assert shares == [0.3333, 0.6667]

    assert invoke("eval", write_project("my"), "--limit", 1).code == 0
    assert invoke("eval", write_project("my"), "--since", "2099-01-01").code == 2
    assert invoke("eval", write_project("my"), "--scorer", "nowhere:score").code == 2


def test_eval_reports_keep_text_as_text(write_project, tmp_path):
    done = invoke("eval", write_project("my"), "--junit", "out/report.xml", "--html", "out/report.html")

    assert ("\x1b" in done.out, "takes another route: general -> cards" in done.out) == (False, True)
    suite = ElementTree.parse(tmp_path / "out/report.xml").getroot().find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert "<script>alert(1)</script> ]]>" in suite.find("testcase[@name='b']/failure").text
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "out/report.html").read_text(encoding="utf-8"))
    assert ("script" in tags, "<script>alert(1)</script>" in "".join(texts)) == (False, True)


def test_eval_export_runs_without_the_store(write_project, tmp_path):
    exported = invoke("eval", "export", write_project("card"), "cases.jsonl", "--run", "a", "--run", "b")
    assert exported.out == "Wrote 2 cases to cases.jsonl.\n"
    shutil.rmtree(tmp_path / ".handrail")
    (tmp_path / "eval_scorers.py").write_text(
        "def is_short(input, recorded, new):\n    return len(new) < 99\n"
    )

    options = "--dataset", "cases.jsonl", "--recorded-model", "--scorer", "eval_scorers:is_short", "--json"
    unchanged, changed = (invoke("eval", write_project(word), *options) for word in ("card", "my"))

    assert (unchanged.code, changed.code, unchanged.json["after"]["mean_scores"]) == (0, 1, {"is_short": 1})
    assert not (tmp_path / ".handrail").exists()


def test_eval_changes_no_byte_of_the_store_and_creates_none(write_project, tmp_path):
    store_path, flow = tmp_path / ".handrail/runs.db", write_project("my")
    for is_format_1 in (False, True):
        if is_format_1:
            with closing(sqlite3.connect(store_path)) as connection:
                connection.executescript("DROP TABLE fragments; PRAGMA user_version=1")
        expected = store_path.read_bytes()
        assert (invoke("eval", flow).code, invoke("eval", "export", flow, "cases.jsonl").code) == (1, 0)
        assert store_path.read_bytes() == expected

    refused = invoke("eval", flow, "--store", "mistyped.db")
    assert (refused.code, "there is no store" in refused.err) == (2, True)
    assert not (tmp_path / "mistyped.db").exists()


def test_eval_reads_the_runs_of_a_stack(write_project, aws_engine, monkeypatch):
    monkeypatch.setattr(client, "connect", {"prod": aws_engine}.get)
    aws_engine.run(find_workflow(write_project("card")), {"text": "my pin"}, run_id="on-stack")

    changed = invoke("eval", write_project("my"), "--stack", "prod", "--json")
    assert (changed.code, [case["id"] for case in changed.json["cases"]]) == (1, ["on-stack"])
    assert invoke("eval", "export", write_project("card"), "cases.jsonl", "--stack", "prod").code == 0
    assert invoke("eval", write_project("card"), "--dataset", "cases.jsonl", "--recorded-model").code == 0


def test_eval_finds_exactly_the_messages_that_a_changed_rule_moves(public_data, local_engine, tmp_path):
    with (public_data / "banking77/test.csv").open(encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)][::10]
    for index, text in enumerate(texts):
        local_engine.run(triage, {"text": text}, run_id=f"m-{index}")
    rules = (
        (PROJECT / "statemachines/triage_routes.yaml").read_text().replace("[stolen,", "[declined, stolen,")
    )
    (tmp_path / "routes.yaml").write_text(rules)
    changed = Workflow(
        "triage", Router(tmp_path / "routes.yaml", routes=triage.flow.routes, name="triage_routes")
    )

    expected = {
        f"m-{index}"
        for index, text in enumerate(texts)
        if "declined" in text.lower() and local_engine.get(f"m-{index}").output.team != "security"
    }
    assert {case.id for case in evaluate(changed, local_engine).regressions} == expected != set()


def test_eval_refuses_a_report_path_that_would_overwrite_another_file(write_project, tmp_path):
    flow, dataset = write_project("card"), tmp_path / "cases.jsonl"
    assert invoke("eval", "export", flow, dataset).code == 0
    content = dataset.read_bytes()

    for options, expected in (
        (("--dataset", dataset, "--junit", dataset.name), "is the data set"),
        (("--html", resolve_store_path(None)), "is the store"),
        (("--html", "report", "--junit", "report"), "is the other report"),
    ):
        result = invoke("eval", flow, *options)
        assert (result.code, expected in result.err) == (2, True)
    assert dataset.read_bytes() == content
    assert invoke("eval", flow).code == 0
