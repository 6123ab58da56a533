from typing import Any

from pydantic import BaseModel

from handrail import IntentRouter, Sensitive, Workflow, step

EXAMPLES = {
    "billing": [
        "I was charged twice",
        "send me an invoice",
        "my card was declined",
        "wrong amount on my bill",
    ],
    "delivery": [
        "where is my parcel",
        "the courier never came",
        "my order is late",
        "tracking shows nothing",
    ],
}


def build_route_step(label):
    def return_label(value: Any) -> str:
        return label

    return step(return_label, name=label)


def build_intent_router(labels=("billing", "delivery", "other"), **options):
    options = {"examples": EXAMPLES, "default": "other", **options}
    return IntentRouter("topic", routes={label: build_route_step(label) for label in labels}, **options)


def build_desk_workflow(input=str, **options):
    return Workflow("desk", build_intent_router(**options), input=input)


def get_last_decision(engine, run):
    """Return the `info` of the run's last routing decision."""
    return [record.info for record in engine.journal(run.id) if "tier" in record.info][-1]


def route_text(engine, workflow, text):
    run = engine.run(workflow, text)
    assert run.status == "completed", run.error
    return run.output, get_last_decision(engine, run)["tier"]


def build_verdict(label, confidence=0.9):
    return {"label": label, "confidence": confidence}


class Secretive(BaseModel):
    text: Sensitive[str]
    note: str = ""
