"""Limits on the requests of an `Agent`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from handrail import Agent, Budget, ConcurrencyLimit, RateLimit, Workflow, clock
from handrail.errors import DefinitionError
from handrail.models.base import Message, Model, ModelError, Reply, Request, SendPermit
from handrail.models.registry import find_model
from handrail.runtime.limits.sliding_window import MAX_PENDING_SECONDS
from handrail.runtime.limits.usage import list_limit_usage
from handrail.testing import tool_call
from tests.support.polling import wait_until
from tests.support.providers.server import MODELS

HOUR = 3600


def create_workflow(*limits, **options):
    return Workflow("clerk", Agent("clerk", prompt="Answer.", max_tokens=500, limits=limits, **options))


def get_usage(engine):
    [usage] = list_limit_usage(engine.store)
    return usage.used, usage.waiting


def test_request_limit_suspends_an_agent_between_turns_and_charges_no_budget(engine, model):
    calls = []

    def look_up() -> str:
        """Look up the order."""
        calls.append(1)
        return "shipped"

    model.add(tool_call("look_up"), "It has shipped.")
    run = engine.run(
        create_workflow(RateLimit("claude", 1, per=HOUR), tools=[look_up], budget=Budget(calls=2))
    )
    assert (run.status, len(model.requests)) == ("waiting", 1)

    clock.skip(HOUR + 2)
    engine.sweep()

    assert (engine.get(run.id).output, len(model.requests), calls) == ("It has shipped.", 2, [1])


def test_token_limit_counts_the_reported_tokens(engine, model):
    model.add(lambda request: Reply("Yes.", input_tokens=290, output_tokens=10))
    workflow = create_workflow(RateLimit("claude", tokens=1000, per=HOUR))

    assert [engine.run(workflow).status for _ in range(3)] == ["completed", "completed", "waiting"]
    assert get_usage(engine) == (600, 1)


def test_token_limit_wakes_a_waiter_when_a_reply_frees_tokens(local_engine, model):
    release = threading.Event()
    model.add(lambda request: release.wait(60) and Reply("Yes.", input_tokens=5, output_tokens=5))
    workflow = create_workflow(RateLimit("claude", tokens=1000, per=HOUR))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(local_engine.run, workflow)
        wait_until(lambda: model.requests)
        waiter = local_engine.run(workflow)
        assert waiter.status == "waiting"
        release.set()

    local_engine.sweep()

    assert local_engine.get(waiter.id).output == "Yes."


def test_token_limit_admits_a_request_above_it_into_an_empty_window(local_engine, model):
    model.add("Yes.")
    assert local_engine.run(create_workflow(RateLimit("claude", tokens=100, per=HOUR))).output == "Yes."


def test_concurrency_limit_on_an_agent_serializes_its_requests(local_engine, model):
    release = threading.Event()
    model.add(lambda request: release.wait(60) and "Yes.")
    workflow = create_workflow(ConcurrencyLimit("local-model", 1))
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(local_engine.run, workflow) for _ in range(3)]
        wait_until(lambda: model.requests and get_usage(local_engine) == (1, 2))
        assert len(model.requests) == 1
        release.set()

    assert [run.result().output for run in runs] == ["Yes."] * 3


class SendingModel(Model):
    """Passes each request's permit to `send`."""

    name, reports_sending = "sending", True

    def __init__(self, send):
        self.send = send

    def complete(self, request):
        self.send(request.permit)
        return Reply("Yes.", input_tokens=5, output_tokens=5)


def sample_usage(engine, *intervals):
    """Return whether anything is counted after each of `intervals`, in seconds."""
    samples = []
    for seconds in intervals:
        clock.skip(seconds)
        samples.append(get_usage(engine)[0] > 0)
    return samples


@pytest.mark.parametrize(
    "limit",
    [RateLimit("claude", 1, per=15), RateLimit("claude", 1, per=60), RateLimit("claude", tokens=900, per=15)],
    ids=["short", "long", "tokens"],
)
def test_late_request_is_counted_until_one_window_after_it_is_sent(local_engine, limit):
    samples = []

    def send_late(permit):
        samples.extend(sample_usage(local_engine, 20))
        permit.on_sent(clock.now())
        samples.extend(sample_usage(local_engine, limit.per - 5, 7))  # a slow reply does not extend it

    assert local_engine.run(create_workflow(limit, model=SendingModel(send_late))).output == "Yes."
    assert samples == [True, True, False]


def test_request_of_a_stalled_worker_expires(local_engine):
    samples = []
    model = SendingModel(lambda _: samples.extend(sample_usage(local_engine, MAX_PENDING_SECONDS + 10, 7)))
    local_engine.run(create_workflow(RateLimit("claude", 1, per=15), model=model))
    assert samples == [True, False]


def test_request_that_fails_unsent_is_counted_from_its_failure(engine):
    def refuse_connection(_permit):
        raise ModelError("rejected", "no connection")

    engine.run(create_workflow(RateLimit("claude", 1, per=20), model=SendingModel(refuse_connection)))
    assert sample_usage(engine, 0, 22) == [True, False]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("on_text", [None, len], ids=["buffered", "streamed"])
def test_provider_sends_on_its_turn_and_reports_that_before_the_reply(providers, name, on_text):
    model, reports, is_reported = find_model(name), [], threading.Event()

    def report_sent(sent_at):
        reports.append((sent_at, threading.current_thread()))
        is_reported.set()

    providers.script = ["Warm.", lambda _: "Reported." if is_reported.wait(30) else "Unreported."]
    model.complete(Request([Message.user("Hello")]))
    permit = SendPermit(clock.now() + 0.1, report_sent)

    reply = model.complete(Request([Message.user("Hello")], on_text=on_text, permit=permit))

    [(sent_at, thread)] = reports
    assert (reply.text, thread) == ("Reported.", threading.current_thread())
    assert sent_at >= permit.not_before


def test_agent_with_invalid_limits_is_refused_at_definition():
    with pytest.raises(DefinitionError, match="a list of RateLimit"):
        Workflow("clerk", Agent("clerk", prompt="Answer.", limits=RateLimit("claude", 5)))
