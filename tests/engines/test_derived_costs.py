"""`handrail cost` counts the writes of search fields and of a followed stream."""

from pydantic import BaseModel

from handrail import Agent, Workflow
from handrail.engines.costs import estimate_bill
from handrail.runtime.streams.text_pages import announce_reader, read_partial_replies
from handrail.testing.aws_usage import Meter
from tests.support.polling import wait_until


class Order(BaseModel):
    customer: str


def measure_run(engine, workflow, value, run_id):
    """Return the counted and the estimated usage of one run."""
    with Meter(engine) as meter:
        assert engine.run(workflow, value, run_id=run_id).status == "completed"
    counted = meter.compute_usage("")
    return counted, {item["unit"]: item["amount"] for item in estimate_bill(engine, run_id)["items"]}


def measure_extra_usage(engine, unit, baseline, variant):
    """Return by how much `variant` exceeds `baseline`, as counted and as estimated."""
    engine.deploy(baseline[0], variant[0])
    for workflow, *_ in (baseline, variant):
        engine.releases.retain(engine.releases.get_current(workflow.name))  # or its first run would
    pairs = zip(measure_run(engine, *baseline), measure_run(engine, *variant), strict=True)
    return [more[unit] - less[unit] for less, more in pairs]


def test_cost_estimate_includes_search_entries(aws_engine):
    def accept(order: Order) -> bool:
        return True

    order = Order(customer="Acme Trading Company Limited")
    plain, indexed = Workflow("plain", accept), Workflow("indexed", accept, search_fields=["customer"])

    assert measure_extra_usage(aws_engine, "write_units", (plain, order, "a"), (indexed, order, "b")) == [
        4,
        4,
    ]


def test_cost_estimate_includes_the_pages_of_a_followed_reply(aws_engine, model):
    def count_stored_characters():
        return sum(len(reply.text) for reply in read_partial_replies(aws_engine.store, "followed").values())

    def stream_reply(request):
        for count in range(3):
            request.on_text("word " * 90)
            wait_until(lambda count=count: count_stored_characters() > 450 * count + 400)
        return "word " * 270

    model.add("word " * 270, stream_reply)
    workflow = Workflow("talk", Agent("talk", prompt="Talk."))
    announce_reader(aws_engine.store, "followed")

    counted, estimated = measure_extra_usage(
        aws_engine, "write_units", (workflow, None, "ignored"), (workflow, None, "followed")
    )

    assert (counted, estimated) == (6, 6)
