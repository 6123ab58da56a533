"""A delegation that books a trip, with a travel and a hotel coordinator."""

from collections import Counter
from decimal import Decimal

from pydantic import BaseModel

from handrail import Delegate, Workflow
from handrail.patterns.delegate import (
    Assignment,
    BusinessError,
    Goal,
)


class Offer(BaseModel):
    name: str
    price: Decimal


class Goals(BaseModel):
    travel: Goal[str]
    hotel: Goal[int] | None = None


class HotelJob(Assignment[int]):
    travel: Offer


class SoldOutError(BusinessError):
    pass


def manager(goals: Goals) -> Goals:
    return goals


def train(city: str) -> Offer:
    return Offer(name=f"train to {city}", price=100)


def hotel(nights: int) -> Offer:
    return Offer(name="inn", price=50 * nights)


def build_goals(**travel):
    return {"travel": {"task": "Oslo", **travel}, "hotel": {"task": 2}}


def build_trip_workflow(travel=train, hotel=hotel, **options):
    return Workflow("trips", Delegate(manager, {"travel": travel, "hotel": hotel}, **options))


def list_executed_steps(engine, run):
    return Counter(r.node.rpartition("/")[2] for r in engine.journal(run.id) if r.kind == "step")


def build_three_coordinators(**coordinators):
    def assign_city(city: str) -> dict[str, Goal[str]]:
        return dict.fromkeys(coordinators, Goal(task=city))

    return Workflow("trips", Delegate(assign_city, coordinators))


def raise_sold_out(city: str) -> Offer:
    raise SoldOutError("no seats", train="R10")


def offer_coach(job: Assignment[str]) -> Offer:
    return Offer(name=f"coach to {job.task}, not {job.setback.details['train']}", price=30)


def plan_legs(city: str) -> dict[str, Goal[str]]:
    return {"out": Goal(task=city)}
