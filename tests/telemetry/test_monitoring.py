import json
import re
from pathlib import Path

import pytest
from aws_cdk import App, Stack
from pydantic import BaseModel

from handrail import (
    Actor,
    Agent,
    Approval,
    Budget,
    Escalation,
    Parallel,
    RateLimit,
    Source,
    Swarm,
    SwarmAgent,
    Workflow,
    step,
)
from handrail.cdk.monitoring import Monitoring
from handrail.cdk.triggers import Triggers
from handrail.cdk.workflows import UNBUNDLED, Workflows
from handrail.engines.stats import stats
from handrail.errors import DefinitionError, LimitExceededError
from handrail.models.base import NO_CACHE_USAGE, CacheUsage, Reply
from handrail.runtime.budgets.shared_ledger import iter_allocations
from handrail.telemetry.emf import sanitize_dimension
from handrail.telemetry.metrics import DIMENSIONS
from handrail.testing import skip_time
from handrail.testing.models import ScriptedModel
from statemachines.prescription import prescription
from tests.support import metered_workflows, tenants
from tests.support.cli import invoke
from tests.support.intents import build_desk_workflow
from tests.support.metered_workflows import Note

SECRET = "walnut-1987"
PRESCRIPTION = json.loads(Path("statemachines/inputs/prescription.json").read_text())


class Outlook(BaseModel):
    trend: str | None


def forecast_up(note: Note) -> Outlook:
    return Outlook(trend="up")


def forecast_down(note: Note) -> Outlook:
    return Outlook(trend="down")


def raise_connection_error(note: Note) -> Outlook:
    raise ConnectionError(note.text)


@step(retries=1, backoff=0.001)
def raise_value_error(note: Note) -> Note:
    raise ValueError(f"cannot read {note.text}")


def build_agent(cache=NO_CACHE_USAGE):
    model = ScriptedModel(
        lambda request: Reply(f"about {SECRET}", input_tokens=100, output_tokens=20, cache=cache)
    )
    return Agent("sum_up", prompt=f"Confidential {SECRET}: {{text}}", input=Note, model=model)


def run_every_pattern(engine):
    """Execute runs that together emit every metric."""
    reader = [SwarmAgent("reader", capabilities=["read"])]
    swarm = Swarm(
        metered_workflows.words,
        metered_workflows.build_identity_step("read"),
        metered_workflows.rejoin,
        capability="read",
        agents=reader,
    )
    sources = {
        "a": Source(forecast_up, reliability=0.9),
        "b": Source(forecast_down),
        "c": Source(raise_connection_error),
    }
    prices = {"scripted": (1.0, 5.0)}
    workflows = [
        metered_workflows.routed,
        metered_workflows.approved,
        Workflow("flaky", raise_value_error),
        Workflow("fanned", swarm),
        Workflow("sources", Parallel(sources)),
        Workflow("asking", build_agent(), budget=Budget(dollars=1, prices=prices)),
        Workflow("broke", build_agent(), budget=Budget(calls=0)),
        Workflow("limited", step(forecast_up, limits=[RateLimit("outlooks", 5, per=86_400)])),
        Workflow("monthly", build_agent(CacheUsage(60, 20)), budget=Budget(tokens=100_000, window="month")),
    ]
    unsure = build_desk_workflow(default=None, labels=("billing", "delivery"))
    if hasattr(engine, "deploy"):
        engine.deploy(*workflows, unsure, prescription)
    for workflow in workflows:
        engine.run(workflow, {"text": f"{SECRET} twice"}, run_id=workflow.name)
    engine.run(unsure, "I was charged twice")
    engine.run(unsure, SECRET)
    engine.run(prescription, PRESCRIPTION, run_id="rx")
    skip_time(3601)
    engine.run(metered_workflows.approved, {"text": SECRET})
    engine.send("rx", "review", actor=Actor("doctor-1", ("doctor",)))
    skip_time(60)
    engine.run(workflows[-1], {"text": "in the sweep's window"})
    engine.sweep()


def collect_emitted_metrics(printed):
    """(namespace, metric, {dimension: value}, value), read as CloudWatch reads the embedded format."""
    for line in map(json.loads, printed.splitlines()):
        for directive in line.get("_aws", {}).get("CloudWatchMetrics", []):
            assert isinstance(line["_aws"]["Timestamp"], int)
            for names in directive["Dimensions"]:
                dimensions = {name: line[name] for name in names}
                assert all(value.isascii() and value.strip() for value in dimensions.values())
                for metric in directive["Metrics"]:
                    assert type(line[metric["Name"]]) in (int, float)
                    yield directive["Namespace"], metric["Name"], dimensions, line[metric["Name"]]


def list_resources(engine, kind):
    found = engine.deployment.template["Resources"].values()
    return [engine.deployment.resolve(each["Properties"]) for each in found if each["Type"] == kind]


SERVICE_NAMESPACES = ("AWS/Lambda", "AWS/States")


def test_dashboard_and_alarm_metrics_are_all_emitted(aws_engine, capsys, caplog):
    def add_monitoring(workflows):
        Monitoring(
            workflows.stack, "Monitoring", workflows, triggers=Triggers(workflows.stack, "T", workflows)
        )

    aws_engine.extras = add_monitoring
    run_every_pattern(aws_engine)
    printed = capsys.readouterr()
    found = list(collect_emitted_metrics(printed.out))

    def is_emitted(namespace, name, dimensions, values):
        expected = (namespace, name, set(dimensions))
        return any(
            (space, metric, set(has)) == expected and values.items() <= has.items()
            for space, metric, has, _ in found
        )

    [dashboard] = list_resources(aws_engine, "AWS::CloudWatch::Dashboard")
    widgets = [widget["properties"] for widget in json.loads(dashboard["DashboardBody"])["widgets"]]
    displayed = set()
    for [metric] in (metric for widget in widgets for metric in widget["metrics"]):
        namespace, dimensions, terms = re.search(
            r"""'{"(.+?)",(.+?)} (.+?)'""", metric["expression"]
        ).groups()
        values = dict(re.findall(r'(\w+)="(.+?)"', terms))
        displayed.add(name := values.pop("MetricName"))
        assert is_emitted(namespace, name, dimensions.split(","), values), metric
    assert displayed == DIMENSIONS.keys()
    assert [widget["title"] for widget in widgets if widget.get("view") == "pie"] == [
        "routed: size, share per label",
        "desk: topic, share per label",
    ]

    alarms = list_resources(aws_engine, "AWS::CloudWatch::Alarm")
    queues = {url.rpartition("/")[2] for url in metered_workflows.list_queue_urls()}
    for alarm in alarms:
        assert ":sns:" in alarm["AlarmActions"][0]
        if alarm["Namespace"] in SERVICE_NAMESPACES:
            continue  # AWS publishes these; tests/cdk/test_quotas.py checks them
        if alarm["Namespace"] == "AWS/SQS":
            assert alarm["Dimensions"][0]["Value"] in queues
        else:
            assert is_emitted(alarm["Namespace"], alarm["MetricName"], alarm.get("Dimensions", []), {}), alarm
    assert len([alarm for alarm in alarms if alarm["Namespace"] not in SERVICE_NAMESPACES]) == 12

    # What CloudWatch would add up is what `stats` reads from the journal.
    for figures in stats(aws_engine.store)["workflows"]:
        own = [(name, value) for _, name, has, value in found if has.get("Workflow") == figures["workflow"]]
        assert sum(value for name, value in own if name == "Tokens") == figures["tokens"]
        timed = sum(each["attempts"] for each in figures["steps"] if each["ms"])
        assert sum(name == "Milliseconds" for name, _ in own) == timed
        assert sum(name == "RunsStarted" for name, _ in own) == figures["runs"]

    logged = printed.out + printed.err + "".join(f"{r.getMessage()}{vars(r)}" for r in caplog.records)
    assert SECRET not in logged


def test_budget_alarm_is_reached_at_80_percent_of_the_highest_key(aws_engine, capsys):
    tenants.skip_to_next_window("day")
    aws_engine.extras = lambda workflows: Monitoring(workflows.stack, "Monitoring", workflows)
    reply = Reply("fine", input_tokens=10, output_tokens=390)
    workflow = tenants.build_workflow(ScriptedModel(lambda request: reply), tokens=1000)
    tenants.list_statuses(aws_engine, workflow, tenants.GLOBEX, tenants.ACME, tenants.ACME)
    aws_engine.sweep()
    printed = capsys.readouterr().out
    used = [metric[2:] for metric in collect_emitted_metrics(printed) if metric[1] == "BudgetUsed"]
    assert used == [({"Budget": "tenant"}, 80), ({}, 80)]
    [alarm] = [
        a for a in list_resources(aws_engine, "AWS::CloudWatch::Alarm") if a.get("MetricName") == "BudgetUsed"
    ]
    assert (alarm["ComparisonOperator"], alarm["Threshold"]) == ("GreaterThanOrEqualToThreshold", 80)

    tenants.skip_to_next_window("day", 7200)
    aws_engine.sweep()
    assert list(iter_allocations(aws_engine.store)) == []


def test_stats_cover_every_pattern(local_engine):
    run_every_pattern(local_engine)
    figures = {each["workflow"]: each for each in stats(local_engine.store)["workflows"]}

    def get_step_figure(workflow, key):
        [value] = [each[key] for each in figures[workflow]["steps"] if key in each]
        return value

    assert get_step_figure("routed", "routes") == {"long": 1}
    assert (
        get_step_figure("flaky", "attempts"),
        get_step_figure("flaky", "retries"),
        get_step_figure("flaky", "failure_rate"),
    ) == (2, 1, 1)
    assert figures["flaky"]["failure_rate"] == 1
    assert (figures["asking"]["tokens"], figures["asking"]["cost"]) == (120, pytest.approx(0.0002))
    assert get_step_figure("asking", "stopped") == {"answered": 1}
    assert figures["broke"]["budget_exceeded"] == 1
    assert figures["fanned"]["agents"] == {"reader": 2}
    assert get_step_figure("sources", "disagreement")["mean"] == 1
    assert get_step_figure("sources", "degradation")["mean"] == pytest.approx(1 / 3, abs=0.001)
    assert figures["desk"]["unroutable"] == 1
    assert (figures["approved"]["overdue_tasks"], figures["approved"]["open_tasks"]) == (1, 1)
    assert figures["approved"]["oldest_task_seconds"] == pytest.approx(60, abs=20)
    states = figures["prescription"]["states"]
    assert sum(state["count"] for state in states) == 1
    assert max(state["seconds"]["p50"] for state in states if state["seconds"]) >= 3601

    displayed = invoke("stats", "--store", local_engine.store.path).out
    assert "size routes: long 100%" in displayed
    assert SECRET not in displayed


def test_stats_cover_a_window_and_count_a_forks_copies_once(local_engine):
    for text in ("a", "b", "c", "longer"):
        run = local_engine.run(metered_workflows.routed, {"text": text})
    local_engine.fork(run.id, "step_1")
    [figures] = invoke("stats", "--store", local_engine.store.path, "--json").json["workflows"]
    [router] = [each for each in figures["steps"] if each["step"] == "size"]
    assert router["routes"] == {"short": 0.75, "long": 0.25}
    assert stats(local_engine.store, runs=2).items() >= {"runs": 2, "more": True}.items()
    assert stats(local_engine.store, seconds=-1).items() >= {"runs": 0, "more": True}.items()
    assert not stats(local_engine.store)["more"]
    assert stats(local_engine.store, workflow="other")["workflows"] == []
    with pytest.raises(LimitExceededError, match="10,000"):
        stats(local_engine.store, runs=10_001)


def test_escalation_does_not_reset_task_age(local_engine):
    sign = Approval("sign", roles=["clerk"], timeout=9000, escalate=Escalation(after=600, roles=["chief"]))
    local_engine.run(Workflow("slow", sign), 1)
    skip_time(1000)
    local_engine.sweep()
    [figures] = stats(local_engine.store)["workflows"]
    assert (figures["overdue_tasks"], figures["oldest_task_seconds"]) == (1, pytest.approx(1000, abs=20))


def test_metric_dimension_is_valid_for_any_name():
    assert sanitize_dimension('审核 "a"') == "%5BA1%6838 %22a%22"


def test_misspelled_alarm_is_rejected():
    stack = Stack(App(context={UNBUNDLED: "one"}), "Shop")
    workflows = Workflows(stack, "Workflows", workflows=[metered_workflows.routed])
    with pytest.raises(DefinitionError, match='no alarm "skew"'):
        Monitoring(stack, "Monitoring", workflows, thresholds={"skew": 5})
