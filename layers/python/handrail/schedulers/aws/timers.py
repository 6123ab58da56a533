"""The timers of suspended lanes that have no execution: delayed SQS messages to the control function.

A message only names its lane, so a duplicate or stale one does nothing. The sweeper covers a lost one.
"""

import json
import math

from handrail import clock
from handrail.aws_clients import get_client
from handrail.journal.records import GRACE_SECONDS
from handrail.runtime.lane import Lane
from handrail.schedulers.aws.settings import Settings

TIMER_MESSAGE = "Timer"
MAX_DELAY_SECONDS = 900  # the limit of SQS; the sweeper starts the timer of a longer wait near its end
MAX_WAIT_SECONDS = 30 * 86_400


def compute_wait_seconds(lane: Lane) -> int:
    """Return the time until the wait of `lane` must be checked, at most `MAX_WAIT_SECONDS`."""
    wait = lane.cursor.wait
    if not wait or wait.deadline is None:
        return MAX_WAIT_SECONDS
    remaining, resend_seconds = wait.deadline - clock.now(), (wait.deadline - wait.opened_at) / 3
    # The sweeper would be too late to send a lost branch request again.
    if lane.cursor.state == "joining" and resend_seconds < GRACE_SECONDS:
        remaining = min(remaining, resend_seconds)
    return max(0, min(math.ceil(remaining), MAX_WAIT_SECONDS))


def start_timer(settings: Settings, lane: Lane) -> None:
    """Send a message that arrives when the wait of `lane` must be checked, if that is soon enough for SQS."""
    delay = compute_wait_seconds(lane)
    if delay <= MAX_DELAY_SECONDS and not lane.cursor.paused:
        detail = {"run": lane.run_id, "lane": lane.name, "seq": lane.seq}
        get_client("sqs").send_message(
            QueueUrl=settings.timer_queue,
            MessageBody=json.dumps({"detail-type": TIMER_MESSAGE, "detail": detail}),
            DelaySeconds=delay,
        )
