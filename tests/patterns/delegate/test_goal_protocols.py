"""A goal's protocols and criteria decide retries, alternatives, escalation and rework."""

import asyncio
import threading
from datetime import UTC, date, datetime

import pytest
from pydantic import BaseModel

from handrail import Chain, Context, Delegate, Gathered, Swarm, Violation, step
from handrail.errors import InvalidInputError
from handrail.patterns.delegate import (
    Assignment,
    Coordinator,
    Criterion,
    TransientError,
    cheapest,
)
from tests.patterns.delegate.trips import (
    HotelJob,
    Offer,
    build_goals,
    build_trip_workflow,
    hotel,
    list_executed_steps,
    offer_coach,
    plan_legs,
    raise_sold_out,
    train,
)


@pytest.mark.parametrize(
    ("protocols", "failures", "status", "attempts"),
    [(["retry"], 3, "completed", 4), (["retry"], 4, "failed", 4), (["human"], 1, "failed", 1)],
)
def test_delegate_transient_error_is_retried_three_times_if_the_goal_allows(
    engine, protocols, failures, status, attempts
):
    keys = []

    @step(backoff=0.001)
    def fail_transiently(offer: Offer, ctx: Context) -> Offer:
        keys.append(ctx.idempotency_key)
        if len(keys) <= failures:
            raise TransientError("busy")
        return offer

    run = engine.run(build_trip_workflow(Chain(train, fail_transiently)), build_goals(protocols=protocols))
    assert (run.status, len(keys), len(set(keys))) == (status, attempts, 1)
    assert list_executed_steps(engine, run)["train"] == 1


@pytest.mark.parametrize(("protocols", "status"), [(["retry"], "completed"), ([], "failed")])
def test_delegate_treats_a_timeout_as_transient(local_engine, expire_timeout, protocols, status):
    started = threading.Event()
    expire_timeout(started)

    @step(backoff=0.001)
    async def block_first_attempt(city: str, ctx: Context) -> str:
        if ctx.attempt == 1:
            started.set()
            await asyncio.Event().wait()
        return city

    assert (
        local_engine.run(build_trip_workflow(block_first_attempt), build_goals(protocols=protocols)).status
        == status
    )


def test_coordinator_compensation_ignores_the_goal(local_engine):
    def fail_refund(offer: Offer) -> None:
        raise ConnectionError("the bank is down")

    def raise_no_rooms(nights: int) -> Offer:
        raise ValueError("no rooms")

    run = local_engine.run(
        build_trip_workflow(step(compensate=fail_refund)(train), raise_no_rooms), build_goals()
    )
    [task] = local_engine.tasks(run_id=run.id)
    assert "the bank is down" in task.evidence["message"]


def test_delegate_business_error_goes_to_the_alternative_only_if_the_goal_allows(engine):
    flow = build_trip_workflow(Coordinator(raise_sold_out, alternative=offer_coach))
    assert (
        engine.run(flow, build_goals(protocols=["alternative"])).output.travel.name
        == "coach to Oslo, not R10"
    )
    run = engine.run(flow, build_goals(protocols=["retry", "human"]))
    assert (run.error.type, run.error.step) == ("SoldOutError", "raise_sold_out")
    assert 'does not allow "alternative"' in run.error.message


def compare(city: str) -> Offer:
    prices = {"train": 100, "flight": 105, "taxi": 106}
    return cheapest({name: Offer(name=name, price=p) for name, p in prices.items()}, lambda o: o.price)


def test_delegate_escalates_a_narrow_decision_with_a_comparison(engine):
    def create_booking(offer: Offer) -> str:
        return f"booked {offer.name}"

    flow = build_trip_workflow(Chain(compare, create_booking))
    run = engine.run(flow, build_goals(protocols=["human"]))
    [task] = engine.tasks(run_id=run.id)
    assert run.status == "needs_human"
    assert task.evidence["details"]["comparison"]["price"] == {"train": "100", "flight": "105"}
    with pytest.raises(InvalidInputError):
        engine.supply(task.id, "taxi")
    run = engine.supply(task.id, "flight")
    assert run.output.travel == "booked flight"

    run = engine.run(flow, build_goals())
    assert (run.status, run.error.type, engine.tasks(run_id=run.id)) == ("failed", "DecisionError", [])


def reduce_price(job: Assignment[str]) -> Offer:
    return Offer(name="train", price=job.feedback[0].actual - 10 if job.feedback else 100)


def test_delegate_bounds_rework_of_the_failing_domain(engine):
    run = engine.run(
        build_trip_workflow(reduce_price), build_goals(criteria=[Criterion(field="price", at_most=70)])
    )
    assert (run.error.type, run.error.details["domains"]) == ("GoalsNotMetError", ["travel"])
    assert run.error.details["results"]["travel"]["price"] == 80
    assert engine.resume(run.id).output.travel.price == 70
    counts = list_executed_steps(engine, run)
    assert (counts["reduce_price"], counts["hotel"], counts["manager"]) == (4, 1, 1)


def test_coordinator_receives_the_new_result_of_a_reworked_dependency(local_engine):
    def offer_by_feedback(job: HotelJob) -> Offer:
        return Offer(name=str(job.travel.price), price=1 if job.feedback else 500)

    cheap = {"criteria": [Criterion(field="price", at_most=90)]}
    goals = {"travel": {"task": "Oslo", **cheap}, "hotel": {"task": 2, **cheap}}
    run = local_engine.run(
        build_trip_workflow(reduce_price, Coordinator(offer_by_feedback, after="travel")), goals
    )
    assert run.output.hotel.name == "90"


def test_delegate_reruns_only_the_dependents_that_read_a_reworked_result(engine):
    def find_nearby(job: HotelJob) -> Offer:
        return Offer(name=str(job.travel.price), price=1)

    request = build_goals(criteria=[Criterion(field="price", at_most=90)])

    assert (
        engine.run(
            build_trip_workflow(reduce_price, Coordinator(find_nearby, after="travel")), request
        ).output.hotel.name
        == "90"
    )
    counts = list_executed_steps(
        engine, engine.run(build_trip_workflow(reduce_price, Coordinator(hotel, after="travel")), request)
    )
    assert (counts["reduce_price"], counts["hotel"]) == (2, 1)


def test_backfill_of_a_coordinators_swarm_follows_the_goal(local_engine):
    def split_cities(city: str) -> list[str]:
        return [city]

    def raise_no_route(city: str) -> str:
        raise ConnectionError("no route")

    def get_missing_detail(seen: Gathered[str]) -> str:
        return seen.missing[0].detail

    run = local_engine.run(
        build_trip_workflow(Swarm(split_cities, raise_no_route, get_missing_detail, minimum=0)), build_goals()
    )
    assert 'does not allow "retry"' in local_engine.backfill(run.id).output


def test_delegate_accept_judges_across_domains(local_engine):
    class Trip(BaseModel):
        travel: Offer
        hotel: Offer | None

    def check_total(trip: Trip) -> list[Violation]:
        too_dear = Violation(error_code="TOTAL", field_path="$.travel.price", actual=trip.travel.price)
        return [too_dear] if trip.travel.price + trip.hotel.price > 190 else []

    run = local_engine.run(build_trip_workflow(reduce_price, accept=check_total), build_goals())
    assert run.output.travel.price == 90
    assert list_executed_steps(local_engine, run)["hotel"] == 1


@pytest.mark.parametrize(
    ("criterion", "status"),
    [
        ({"field": "price", "at_least": 100.0, "at_most": "100"}, "completed"),
        ({"field": "price", "equals": 100}, "completed"),
        ({"field": "price", "equals": "100.00"}, "completed"),
        ({"field": "name", "equals": "train to Oslo"}, "completed"),
        ({"field": "name", "equals": "bus"}, "failed"),
        ({"field": "name", "at_most": 5}, "failed"),
        ({"field": "cost", "at_most": 500}, "failed"),
    ],
)
def test_delegate_evaluates_criteria(local_engine, criterion, status):
    assert local_engine.run(build_trip_workflow(), build_goals(criteria=[criterion])).status == status


def test_nested_delegate_failure_is_handled_by_the_parent_goal(engine):
    flow = build_trip_workflow(
        Coordinator(Delegate(plan_legs, {"out": raise_sold_out}), alternative=offer_coach)
    )
    assert engine.run(flow, build_goals(protocols=["alternative"])).output.travel.price == 30


@pytest.mark.parametrize(
    ("bounds", "outcome"),
    [
        ({"at_least": date(2030, 5, 1), "at_most": "2030-05-02"}, "completed"),
        ({"equals": date(2030, 5, 2)}, "completed"),
        ({"at_most": "2030-05-02T11:00:00+02:00"}, "completed"),
        ({"at_most": date(2030, 5, 1)}, "GoalsNotMetError"),
        ({"at_most": datetime(2030, 5, 2, tzinfo=UTC)}, "GoalsNotMetError"),
        ({"at_most": "2031-01-01T00:00:00"}, "GoalsNotMetError"),
    ],
)
def test_delegate_criterion_bounds_a_date(local_engine, bounds, outcome):
    def return_arrival_time(city: str) -> dict[str, datetime]:
        return {"arrives": datetime(2030, 5, 2, 9, tzinfo=UTC)}

    run = local_engine.run(
        build_trip_workflow(return_arrival_time, max_reworks=0),
        build_goals(criteria=[{"field": "arrives", **bounds}]),
    )
    assert (run.error.type if run.error else run.status) == outcome
