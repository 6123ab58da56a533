"""The state machines that the tests of this package run."""

from decimal import Decimal

from pydantic import BaseModel

from handrail import Actor, Context, StateMachine, Workflow

BUYER = Actor("buyer-1", ("buyer",))


class Purchase(BaseModel):
    amount: Decimal = Decimal("99.99")
    owner: str = "buyer-1"
    user_role: str = "buyer"
    trail: list[str] = []


class Amendment(BaseModel):
    extra: Decimal


def build_logging_action(name):
    return lambda data: data.trail.append(name)


def note_event(data: Purchase, ctx: Context) -> Purchase:
    event = ctx.event
    data.trail.append(f"{event.user_id} as {event.user_role}: {event.source}>{event.target} {event.payload}")
    return data


def add(data: Purchase, ctx: Context) -> Purchase:
    return data.model_copy(update={"amount": data.amount + ctx.event.payload.extra})


def build_purchase_workflow(funded=lambda data: True, add=add, **options):
    actions = {
        "note_exit": build_logging_action("exit"),
        "note_entry": build_logging_action("entry"),
        "note_event": note_event,
        "add": add,
    }
    machine = StateMachine.load(
        "purchase.yaml",
        data=Purchase,
        guards={"funded": funded},
        actions=actions,
        payloads={"amend": Amendment},
        **{"guard_timeout": 10, **options},
    )
    return Workflow("purchases", machine)


def start_checked_run(engine, **options):
    run = engine.run(build_purchase_workflow(**options), {})
    return engine.send(run.id, "check", actor=BUYER)


def write_machine(tmp_path, text, **code):
    (tmp_path / "door.yaml").write_text(text)
    return StateMachine.load(tmp_path / "door.yaml", **{"guard_timeout": 10, **code})
