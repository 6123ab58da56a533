"""A Delegate gives each coordinator its own goal, dependency results and budget share."""

import threading
from typing import Any

import pytest
from pydantic import BaseModel, SecretStr

from handrail import Agent, Budget, Chain, Context, Delegate, Gathered, Sensitive, Swarm, Workflow
from handrail.engines.views import serialize_record
from handrail.errors import DefinitionError, NeedsHumanError, NotFoundError
from handrail.patterns.delegate import (
    Coordinator,
    Goal,
)
from handrail.testing.models import ScriptedModel
from tests.patterns.delegate.trips import (
    Goals,
    HotelJob,
    Offer,
    build_goals,
    build_three_coordinators,
    build_trip_workflow,
    hotel,
    list_executed_steps,
    manager,
    plan_legs,
    train,
)
from tests.support.history import dump_displayed_json


def test_coordinator_receives_its_goal_and_dependency_results(engine):
    def offer_dependent_hotel(job: HotelJob) -> Offer:
        return Offer(name=f"{job.task} nights after the {job.travel.name}", price=1)

    run = engine.run(
        build_trip_workflow(hotel=Coordinator(offer_dependent_hotel, after=["travel"])), build_goals()
    )
    assert run.output.hotel.name == "2 nights after the train to Oslo"


def test_coordinators_run_concurrently_on_their_own_slices(local_engine):
    together = threading.Barrier(2, timeout=10)

    def return_job(job: Any) -> Any:
        together.wait()
        return job

    run = local_engine.run(
        build_trip_workflow(return_job, return_job), build_goals(constraints=["no night trains"])
    )
    assert run.output.travel["constraints"] == ["no night trains"]
    assert "Oslo" not in repr(run.output.hotel)


def test_coordinator_context_shows_only_its_assignment(engine):
    def plan_legs(city: str) -> list[str]:
        return [city]

    def read_sibling_output(city: str, ctx: Context) -> str:
        read = getattr(ctx, "output_" + "of")  # not visible to the definition check
        with pytest.raises(NotFoundError):
            read(manager)
        return f"{read(plan_legs)} {ctx.input.task} {ctx.input.constraints}"

    def get_first_result(seen: Gathered[str]) -> str:
        return seen.results[0]

    run = engine.run(
        build_trip_workflow(Swarm(plan_legs, read_sibling_output, get_first_result)),
        build_goals(constraints=["by day"]),
    )
    assert run.output.travel == "['Oslo'] Oslo ['by day']"


def test_coordinator_waits_only_for_its_dependencies(engine):
    def request_human(city: str) -> str:
        raise NeedsHumanError("which?")

    def list_dependency_results(job: Any) -> Any:
        return [job.get("a"), job.get("b")]

    late, last = (
        Coordinator(list_dependency_results, after="b"),
        Coordinator(list_dependency_results, after=["a", "late"]),
    )
    run = engine.run(build_three_coordinators(last=last, late=late, a=request_human, b=train), "Oslo")
    assert list_executed_steps(engine, run) == {"assign_city": 1, "train": 1, "list_dependency_results": 1}

    [task] = engine.tasks(run_id=run.id)
    results = engine.supply(task.id, "this").output
    assert (results.late[1]["name"], results.last[0]) == ("train to Oslo", "this")


def test_failed_coordinator_blocks_only_its_dependents(engine):
    broken = [True]

    def fail_while_broken(city: str) -> str:
        assert not broken
        return city

    def return_city(city: str) -> str:
        return city

    after = {"c": Coordinator(return_city, after="b"), "d": Coordinator(train, after="a")}
    run = engine.run(
        build_three_coordinators(
            a=fail_while_broken, b=return_city, **after, e=Coordinator(train, after="d")
        ),
        "Oslo",
    )
    assert (run.error.step, list_executed_steps(engine, run)) == (
        "fail_while_broken",
        {"assign_city": 1, "return_city": 2},
    )

    broken.clear()
    assert engine.resume(run.id).output.e.name == "train to Oslo"
    assert list_executed_steps(engine, run) == {
        "assign_city": 1,
        "return_city": 2,
        "fail_while_broken": 1,
        "train": 2,
    }


def test_manager_selects_the_coordinators(engine):
    class Trip(BaseModel):
        travel: Offer
        hotel: Offer | None

    run = engine.run(build_trip_workflow(output=Trip), {"travel": {"task": "Oslo"}})
    assert run.output == Trip(travel=train("Oslo"), hotel=None)
    assert "hotel" not in list_executed_steps(engine, run)


def test_delegate_resume_reruns_only_the_failed_step_of_the_failed_domain(engine):
    broken = [True]

    def book(offer: Offer) -> Offer:
        if broken:
            raise ValueError("a bug")
        return offer

    run = engine.run(
        build_trip_workflow(Chain(train, book)), build_goals(protocols=["retry", "alternative", "human"])
    )
    assert (run.error.type, run.error.step) == ("ValueError", "book")
    broken.clear()
    assert engine.resume(run.id).status == "completed"
    assert list_executed_steps(engine, run) == {"manager": 1, "train": 1, "book": 1, "hotel": 1}


def test_delegate_validates_a_dict_of_goals(local_engine):
    def as_given(goals: dict[str, Any]) -> dict[str, Any]:
        return goals

    flow = Workflow("trips", Delegate(as_given, {"travel": train}))
    assert local_engine.run(flow, {}).output.travel is None
    assert 'Did you mean "travel"' in local_engine.run(flow, {"travl": {"task": "Oslo"}}).error.message


def test_delegate_keeps_private_fields_masked(local_engine):
    class Card(BaseModel):
        number: SecretStr

    def load_card(city: str) -> Card:
        return Card(number="4111-secret")

    run = local_engine.run(
        build_trip_workflow(load_card), build_goals(criteria=[{"field": "number", "equals": "other"}])
    )
    assert run.status == "failed"
    for record in local_engine.journal(run.id):
        assert "4111-secret" not in repr(serialize_record(local_engine.store, record, data=True))


def test_delegate_reports_definition_errors():
    def read_sibling_output(nights: int, ctx: Context) -> Goals:
        return ctx.output_of(manager)

    with pytest.raises(DefinitionError) as caught:
        build_trip_workflow(Coordinator(hotel, after=["hotle"]), read_sibling_output)
    for part in ('Did you mean "hotel"', '"travel" is given str', 'reads the output of "manager"'):
        assert part in str(caught.value)
    with pytest.raises(DefinitionError, match="wait for each other"):
        build_trip_workflow(Coordinator(train, after=["hotel"]), Coordinator(hotel, after=["travel"]))
    with pytest.raises(DefinitionError, match=r'(?s)goal "hotel".*field "taxi"'):
        Workflow("trips", Delegate(manager, {"travel": train, "taxi": train}))
    with pytest.raises(DefinitionError, match="by name"):
        Delegate(manager, [train])
    with pytest.raises(DefinitionError, match="max_depth"):
        build_trip_workflow(Delegate(plan_legs, {"out": Delegate(plan_legs, {"out": train})}), max_depth=2)


def test_each_coordinator_has_its_own_share_of_the_budget(engine):
    model = ScriptedModel(lambda request: "x")
    ask = Agent("ask", prompt="{input}", input=str, output=str, model=model)

    def get_remaining_calls(nights: int, ctx: Context) -> float:
        return ctx.budget_left.calls

    def build_flow(calls):
        coordinators = {"travel": Chain(*[ask] * calls), "hotel": Coordinator(get_remaining_calls, share=3)}
        return Workflow(f"trips_{calls}", Delegate(manager, coordinators), budget=Budget(calls=8))

    run = engine.run(build_flow(2), build_goals())
    assert (run.error, run.output and run.output.hotel) == (None, 6)
    assert engine.run(build_flow(3), build_goals()).error.type == "BudgetExceededError"
    assert len(model.requests) == 4


class PlainPlan(BaseModel):
    travel: Goal[str]


class PrivatePlan(BaseModel):
    travel: Sensitive[Goal[str]]


@pytest.mark.parametrize("plan_type", [PrivatePlan, Sensitive[PlainPlan]])
def test_delegate_assigns_a_sensitive_goal_masked(local_engine, plan_type):
    def plan(request: int) -> plan_type:
        return {"travel": {"task": "Longyearbyen"}}

    def travel(city: str) -> str:
        return f"train to {city}"

    run = local_engine.run(Workflow("trips", Delegate(plan, {"travel": travel})), 1)

    assert run.output.travel == "train to Longyearbyen"
    assert "Longyearbyen" not in dump_displayed_json(local_engine, run.id)
