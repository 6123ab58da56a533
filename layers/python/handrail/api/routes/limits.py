"""The route for budgets and limits that hold across runs."""

from typing import Annotated

from pydantic import Field

from handrail.api import responses
from handrail.api.calls import Call
from handrail.api.routing import Limit, Name, RouteGroup
from handrail.errors import NotAllowedError

routes = RouteGroup("limits")


@routes.add("GET /limits", "list_limits")
def list_limits(
    call: Call,
    name: Name | None = None,
    key: Annotated[Name | None, Field(description="The value of a key, not its digest")] = None,
    limit: Limit = 100,
) -> responses.LimitPage:
    """List the use and queue length of windowed budgets, rate limits and concurrency limits."""
    if call.caller.find_workflows("read") is not None:
        raise NotAllowedError(
            f'{call.actor.id} needs the permission "read" on all workflows, since they share limits',
            cause="no_permission",
        )
    statuses = call.engine.limits(name=name, key=key, limit=limit + 1)
    items = [
        responses.LimitStatus.model_validate(
            vars(status) | {"resets_at": status.resets_at and status.resets_at.isoformat()}
        )
        for status in statuses[:limit]
    ]
    return responses.LimitPage(items=items, more=len(statuses) > limit)
