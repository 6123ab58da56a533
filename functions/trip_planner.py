"""Plans a trip from a small catalogue: a manager, three coordinators, and their specialists."""

from decimal import Decimal

from pydantic import BaseModel, Field

from handrail import Context, Violation, step
from handrail.patterns.delegate import Assignment, BusinessError, Criterion, Goal, cheapest


class TripRequest(BaseModel):
    city: str
    nights: int = Field(gt=0)
    budget: Decimal = Field(gt=0)
    interests: list[str] = []


class Ticket(BaseModel):
    mode: str
    price: Decimal
    arrives: int  # the hour
    seats: int


class Room(BaseModel):
    hotel: str
    price: Decimal
    desk_closes: int  # the hour


class Outing(BaseModel):
    name: str
    interest: str
    price: Decimal


class Stay(BaseModel):
    city: str
    nights: int


class TripGoals(BaseModel):
    transport: Goal[str]
    lodging: Goal[Stay]
    activities: Goal[list[str]] | None


class LodgingJob(Assignment[Stay]):
    transport: Ticket


class Trip(BaseModel):
    transport: Ticket
    lodging: Room
    activities: list[Outing] | None


class SoldOutError(BusinessError):
    pass


FARES = {
    "Lisbon": [("train", 140, 17, 0), ("flight", 190, 12, 0), ("coach", 70, 22, 9)],
    "Porto": [("train", 120, 16, 4), ("flight", 124, 11, 2), ("coach", 60, 23, 9)],
    "Seville": [("train", 110, 15, 6), ("flight", 180, 10, 3), ("coach", 65, 21, 9)],
}
HOTELS = [("Garden Guesthouse", 60, 20), ("Station Hotel", 85, 24)]
OUTINGS = [("Market tour", "food", 35), ("Tasting menu", "food", 120), ("Old town walk", "history", 15)]


@step
def set_goals(request: TripRequest) -> TripGoals:
    def make_price_criteria(budget_share: str) -> list[Criterion]:
        return [Criterion(field="price", at_most=request.budget * Decimal(budget_share))]

    stay = Stay(city=request.city, nights=request.nights)
    return TripGoals(
        transport=Goal(
            task=request.city,
            criteria=make_price_criteria("0.4"),
            protocols=["retry", "alternative", "human"],
        ),
        lodging=Goal(task=stay, criteria=make_price_criteria("0.6"), protocols=["retry"]),
        activities=Goal(task=request.interests) if request.interests else None,
    )


@step
def search_fares(city: str) -> list[Ticket]:
    return [ticket for ticket in _list_tickets(city) if ticket.mode != "coach"]


@step
def pick_fare(tickets: list[Ticket]) -> Ticket:
    if not tickets:
        raise SoldOutError("no train or flight has a seat")
    return cheapest({ticket.mode: ticket for ticket in tickets}, lambda ticket: ticket.price)


@step
def find_coach(city: str) -> Ticket:
    coaches = {ticket.mode: ticket for ticket in _list_tickets(city) if ticket.mode == "coach"}
    return cheapest(coaches, lambda ticket: ticket.price)


@step
def find_room(job: LodgingJob) -> Room:
    rooms = {
        hotel: Room(hotel=hotel, price=Decimal(rate * job.task.nights), desk_closes=closes)
        for hotel, rate, closes in HOTELS
        if closes > job.transport.arrives
    }
    return cheapest(rooms, lambda room: room.price)


@step
def pick_outings(job: Assignment[list[str]]) -> list[Outing]:
    """Return the outings that match the interests; on rework, only those within the remaining budget."""
    outings = [Outing(name=n, interest=i, price=Decimal(price)) for n, i, price in OUTINGS if i in job.task]
    outings.sort(key=lambda outing: outing.price)
    while job.feedback and outings and sum(o.price for o in outings) > job.feedback[0].expected["at_most"]:
        outings.pop()
    return outings


@step
def check_total(trip: Trip, ctx: Context) -> list[Violation]:
    remaining = ctx.input.budget - trip.transport.price - trip.lodging.price
    requested = sum(outing.price for outing in trip.activities or ())
    if not trip.activities or requested <= remaining:
        return []
    return [
        Violation(
            error_code="OVER_BUDGET",
            field_path="$.activities",
            expected={"at_most": remaining},
            actual=requested,
        )
    ]


def _list_tickets(city: str) -> list[Ticket]:
    if city not in FARES:
        raise LookupError(f"the catalogue has no fares to {city}; it has {', '.join(FARES)}")
    return [
        Ticket(mode=mode, price=Decimal(price), arrives=arrives, seats=seats)
        for mode, price, arrives, seats in FARES[city]
        if seats
    ]
