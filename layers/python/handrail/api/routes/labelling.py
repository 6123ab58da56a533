"""Routes for labelling the texts that an intent router could not classify."""

from functools import partial
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from handrail.api import responses, rule_responses
from handrail.api.access import Permission
from handrail.api.calls import Call
from handrail.api.paging import Cursor, format_cursor
from handrail.api.routes.rules import Change, Rollback, call_as_publisher, call_as_reader
from handrail.api.routes.runs import copy_attributes
from handrail.api.routing import (
    BINARY,
    Comment,
    HttpResponse,
    Limit,
    Name,
    RequestModel,
    Reveal,
    RouteGroup,
    build_attachment,
)
from handrail.errors import NotFoundError

if TYPE_CHECKING:
    from handrail.patterns.intent_queue import LabellingQueue

_SUBJECT = "examples"

routes = RouteGroup("labelling")


class Label(RequestModel):
    label: Name


class HeldOutText(RequestModel):
    text: Comment
    label: Name


class ExamplesReviewRequest(RequestModel):
    held_out: list[HeldOutText] = Field(
        [], max_length=10_000, description="By default, a fifth of the examples"
    )


class ExamplesPublication(Change):
    percent: float | None = Field(None, gt=0, lt=100, description="A canary's share of runs")
    reviewed: Name | None = Field(None, description="Refuse unless the labels still give this SHA-256")


@routes.add("GET /workflows/<workflow>/intents", "list_intent_routers")
def list_intent_routers(call: Call, workflow: str) -> responses.Items[rule_responses.IntentRouter]:
    """List the intent routers that have queued a text, with their labels."""
    routers = _open_queue(call, workflow, None, "read", "publish").routers()
    names = (name for name in routers if name.startswith(f"{workflow}."))
    return responses.Items(
        items=[rule_responses.IntentRouter(router=name, labels=routers[name]) for name in names]
    )


@routes.add("GET /workflows/<workflow>/intents/texts", "list_texts")
def list_texts(
    call: Call,
    workflow: str,
    router: Name,
    labelled: bool = False,
    dismissed: bool = False,
    limit: Limit = 100,
    cursor: Cursor | None = None,
    reveal: Reveal = False,
) -> responses.Page[rule_responses.QueuedText]:
    """List the unlabelled, `labelled` or `dismissed` texts, newest first. Equal texts are listed once."""
    queue = _open_queue(call, workflow, router, "read", "publish")
    call.authorize_reveal(workflow, reveal)
    list_page = partial(queue.texts, router, labelled=labelled, dismissed=dismissed)
    texts = list_page(limit=limit, before=cursor, reveal=reveal)
    # A second listing, since one more revealed text would be recorded in its run's audit trail.
    has_next = len(texts) == limit and list_page(limit=1, before=texts[-1].page_key)
    return responses.Page(
        items=[copy_attributes(text, rule_responses.QueuedText) for text in texts],
        next=format_cursor(texts[-1].page_key) if has_next else None,
    )


@routes.add("POST /workflows/<workflow>/intents/texts/<text_id>", "label_text")
def label_text(
    call: Call, workflow: str, text_id: str, router: Name, body: Label
) -> rule_responses.LabelledText:
    """Label a text."""
    _open_queue(call, workflow, router, "publish").label(router, text_id, body.label, call.actor)
    return rule_responses.LabelledText(id=text_id, label=body.label)


@routes.add("DELETE /workflows/<workflow>/intents/texts/<text_id>", "dismiss_text")
def dismiss_text(call: Call, workflow: str, text_id: str, router: Name) -> rule_responses.TextReference:
    """Dismiss a text, which `restore_text` undoes."""
    _open_queue(call, workflow, router, "publish").dismiss(router, text_id)
    return rule_responses.TextReference(id=text_id)


@routes.add("POST /workflows/<workflow>/intents/texts/<text_id>/restore", "restore_text")
def restore_text(call: Call, workflow: str, text_id: str, router: Name) -> rule_responses.TextReference:
    """Undo the dismissal of a text."""
    _open_queue(call, workflow, router, "publish").restore(router, text_id)
    return rule_responses.TextReference(id=text_id)


@routes.add("GET /workflows/<workflow>/intents/examples", "download_examples", media_type=BINARY)
def download_examples(
    call: Call, workflow: str, router: Name, format: Literal["csv", "yaml"] = "csv", reveal: Reveal = False
) -> HttpResponse:
    """Download the labelled texts as a file of examples."""
    from handrail.patterns.intent_router.examples import format_examples

    queue = _open_queue(call, workflow, router, "read", "publish")
    examples = queue.examples(router, reveal=call.authorize_reveal(workflow, reveal))
    return build_attachment(format_examples(examples, f".{format}").encode(), f"{router}.{format}")


@routes.add("GET /workflows/<workflow>/intents/versions", "get_examples_status")
def get_examples_status(call: Call, workflow: str, router: Name) -> rule_responses.TableStatus:
    """Get the deployed, active and canary versions of a router's examples."""
    return rule_responses.TableStatus(
        **call_as_reader(call, workflow, "status", subject=_SUBJECT, router=router)
    )


@routes.add("GET /workflows/<workflow>/intents/versions/history", "list_examples_publications")
def list_examples_publications(
    call: Call, workflow: str, router: Name
) -> responses.Items[rule_responses.Publication]:
    """List the publications of examples, newest first."""
    history = call_as_reader(call, workflow, "history", subject=_SUBJECT, router=router)
    return responses.Items(items=[rule_responses.Publication(**entry) for entry in history])


@routes.add("GET /workflows/<workflow>/intents/versions/canary", "compare_examples_canary")
def compare_examples_canary(call: Call, workflow: str, router: Name) -> rule_responses.CanaryComparison:
    """Compare the running canary with the active examples."""
    return rule_responses.CanaryComparison(
        **call_as_reader(call, workflow, "compare", subject=_SUBJECT, router=router)
    )


@routes.add("POST /workflows/<workflow>/intents/versions/review", "review_examples")
def review_examples(
    call: Call, workflow: str, router: Name, body: ExamplesReviewRequest
) -> rule_responses.ExamplesReview:
    """Evaluate the examples with the current labels against the active ones, without publishing them."""
    held_out = [[example.text, example.label] for example in body.held_out]
    review = call_as_publisher(call, workflow, "review", subject=_SUBJECT, router=router, held_out=held_out)
    return rule_responses.ExamplesReview(**review)


@routes.add("POST /workflows/<workflow>/intents/versions/publish", "publish_examples")
def publish_examples(
    call: Call, workflow: str, router: Name, body: ExamplesPublication
) -> rule_responses.TableStatus:
    """Publish the current labels as a new version of the examples."""
    return _change_examples(call, workflow, router, "publish", body)


@routes.add("POST /workflows/<workflow>/intents/versions/promote", "promote_examples")
def promote_examples(call: Call, workflow: str, router: Name, body: Change) -> rule_responses.TableStatus:
    """Activate the canary's examples for every run."""
    return _change_examples(call, workflow, router, "promote", body)


@routes.add("POST /workflows/<workflow>/intents/versions/rollback", "roll_back_examples")
def roll_back_examples(call: Call, workflow: str, router: Name, body: Rollback) -> rule_responses.TableStatus:
    """Stop the canary or, if there is none, activate earlier examples."""
    return _change_examples(call, workflow, router, "rollback", body)


def _change_examples(
    call: Call, workflow: str, router: str, operation: str, body: Change
) -> rule_responses.TableStatus:
    status = call_as_publisher(
        call, workflow, operation, subject=_SUBJECT, router=router, **body.model_dump()
    )
    return rule_responses.TableStatus(**status)


def _open_queue(call: Call, workflow: str, router: str | None, *permissions: Permission) -> LabellingQueue:
    from handrail.patterns.intent_queue import LabellingQueue

    call.caller.require(workflow, *permissions)
    queue = LabellingQueue(call.engine.store)
    # Checked here, since the queue's own error suggests the routers of other workflows.
    if router and not (router.startswith(f"{workflow}.") and router in queue.routers()):
        raise NotFoundError(f'no router "{router}" of workflow "{workflow}" has queued a text')
    return queue
