"""The event that ends a stream when its run stops."""

from itertools import islice

from ag_ui import core as ui

from handrail.engines.streaming.record_events import describe_wait
from handrail.engines.views import Run
from handrail.journal.kinds import WaitKind
from handrail.journal.records import ROOT, VALUE
from handrail.runtime.lane import Lane, format_lane_tag
from handrail.serialization import codec
from handrail.stores.base import Store

_MAX_RESULT_BYTES = 256 * 1024
_MAX_INTERRUPTS = 100


def build_stop_event(store: Store, run: Run) -> ui.BaseEvent:
    metadata = {"status": run.status}
    if run.status == "failed":
        error = run.error
        message = error.message if error else "the run failed, and its data was erased"
        return ui.RunErrorEvent(message=message, code=error.type if error else None, metadata=metadata)
    event = ui.RunFinishedEvent(thread_id=run.id, run_id=run.id, metadata=metadata)
    if run.status == "cancelled":
        event.outcome = ui.RunFinishedCancelledOutcome()
    elif run.status == "waiting" and run.conversation:
        pass  # after an interrupt, an AG-UI client would refuse to send the next message
    elif run.status != "completed":
        interrupts = _list_interrupts(store, run.id) if run.status != "paused" else []
        event.outcome = ui.RunFinishedInterruptOutcome(
            interrupts=interrupts or [ui.Interrupt(id=run.id, reason=run.status)]
        )
    elif not run.erased:
        root = Lane.load(store, run.id)
        if len(data := root.get_payload(root.cursor.slots[VALUE]).data) <= _MAX_RESULT_BYTES:
            event.result = codec.to_masked_json(data)
    return event


def _list_interrupts(store: Store, run_id: str) -> list[ui.Interrupt]:
    rows = (row for row in store.list_lanes(run_id) if row.status in ("waiting", "needs_human"))
    interrupts = []
    for lane_name in islice(dict.fromkeys([ROOT, *(row.lane for row in rows)]), _MAX_INTERRUPTS):
        head = store.get_head(run_id, lane_name)
        if head and head.cursor.wait_kind not in (None, WaitKind.JOIN):
            wait = describe_wait(store, head)
            interrupt_id = wait.get("task") or f"{run_id}~{head.seq}{format_lane_tag(lane_name)}"
            interrupts.append(
                ui.Interrupt(
                    id=interrupt_id, reason=wait["kind"], expires_at=wait.get("deadline"), metadata=wait
                )
            )
    return interrupts
