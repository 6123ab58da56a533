"""The route that explains a step's model calls and tool calls."""

from typing import Annotated

from pydantic import Field

from handrail.api.calls import Call
from handrail.api.routes.runs import Position
from handrail.api.routing import Reveal, RouteGroup
from handrail.engines.transcripts.models import Transcript
from handrail.errors import NotFoundError
from handrail.journal.records import ROOT
from handrail.runtime.reveals import record_reveal

routes = RouteGroup("runs")


@routes.add("GET /runs/<run_id>/transcript", "get_transcript")
def get_transcript(
    call: Call,
    run_id: str,
    seq: Annotated[Position, Field(description="Any record of the step, as the timeline lists it")],
    lane: Annotated[str, Field(max_length=1000)] = ROOT,
    offset: Annotated[
        Position | None, Field(description="The index of the first turn. By default, the page that has `seq`")
    ] = None,
    limit: Annotated[int, Field(ge=1, le=100, description="The maximum number of turns")] = 20,
    reveal: Reveal = False,
) -> Transcript:
    """Get a step's messages, model calls, tool calls and waits, over all the turns of an agent."""
    from handrail.engines.transcripts.reading import read_transcript  # keeps cold starts short

    root, store = call.load_run(run_id, "read"), call.engine.store
    call.authorize_reveal(root.workflow, reveal)
    if not (anchor := store.get_record(run_id, lane, seq)):
        raise NotFoundError(f'run "{run_id}" has no record {seq} in the lane "{lane:.200}"')
    if reveal:
        record_reveal(store, run_id, "journal")
    return read_transcript(store, anchor, offset=offset, limit=limit, reveal=reveal)
