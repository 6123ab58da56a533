"""The diagnostic workflow that every stack deploys. Each route reverses a text by another mechanism."""

from typing import Literal

from pydantic import BaseModel

from handrail.definition.flow import Chain
from handrail.definition.workflow import Workflow
from handrail.engines.aws.doctor import WORKFLOW_NAME
from handrail.patterns.approval.flow import Approval
from handrail.patterns.approval.models import Notice
from handrail.patterns.router.flow import Router
from handrail.patterns.sleep.flow import Sleep
from handrail.patterns.swarm.flow import Swarm
from handrail.patterns.swarm.models import Gathered
from handrail.runtime.current_lane import CURRENT_LANE

type Route = Literal["step", "fan_out", "approval", "timer"]

LINKS_NAMESPACE = "doctor"  # each approval's callback link, by run id
TIMER_SECONDS = 2
_APPROVER = "doctor"
_APPROVAL_TIMEOUT_SECONDS = 3600


class Sample(BaseModel):
    route: Route
    text: str


def choose_route(sample: Sample) -> Route:
    return sample.route


def reverse_text(sample: Sample) -> str:
    return sample.text[::-1]


def split_words(sample: Sample) -> list[Sample]:
    return [Sample(route=sample.route, text=word) for word in sample.text.split()]


def join_words(words: Gathered[str]) -> str:
    return " ".join(reversed(words.results))


def save_link(notice: Notice[Sample]) -> None:
    lane = CURRENT_LANE.get()
    assert lane
    lane.store.update_document(LINKS_NAMESPACE, lane.run_id, lambda _: notice.links[_APPROVER].encode())


_approval = Approval("approve", assignees=[_APPROVER], notify=save_link, timeout=_APPROVAL_TIMEOUT_SECONDS)
doctor: Workflow[Sample, str] = Workflow(
    WORKFLOW_NAME,
    Router(
        choose_route,
        {
            "step": reverse_text,
            "fan_out": Swarm(split_words, reverse_text, join_words),
            "approval": Chain(_approval, reverse_text),
            "timer": Chain(Sleep(TIMER_SECONDS), reverse_text),
        },
    ),
)
