"""Who may answer an approval. It all follows from the wait's terms, so an inbox needs no workflow code."""

from handrail.errors import ConflictError, InvalidInputError, NotAllowedError
from handrail.journal.records import Actor, Record
from handrail.journal.wait_state import ApprovalParameters


def get_requesters(first: Record) -> set[str]:
    """Who started a run, and the requesters that it inherited from the runs it derives from."""
    actor = first.fields.actor
    return {*first.origin.requesters, *([actor.id] if actor else [])}


def get_chosen_role(actor: Actor) -> str | None:
    """The role that the actor chose to act in, if any."""
    if actor.role is not None and actor.role not in actor.roles:
        raise NotAllowedError(f'{actor.id} does not hold the role "{actor.role}"', cause="role_not_held")
    return actor.role


def get_acting_role(actor: Actor) -> str | None:
    """The one role that a guard sees."""
    if actor.role is None and len(set(actor.roles)) > 1:
        message = f"{actor.id} holds several roles ({', '.join(actor.roles)}); say which one to act in"
        raise NotAllowedError(message, cause="role_not_chosen")
    return get_chosen_role(actor) or next(iter(actor.roles), None)


def resolve_deciding_role(terms: ApprovalParameters, actor: Actor, *, approving: bool) -> str | None:
    """The role in which `actor` decides; None for an assignee who acts in none. Refuses anyone else."""
    chosen = get_chosen_role(actor)
    role = next((role for role in ([chosen] if chosen else actor.roles) if role in terms["roles"]), None)
    if role is None and actor.id not in terms["assignees"]:
        allowed = [*(f'the role "{role}"' for role in terms["roles"]), *terms["assignees"]]
        raise NotAllowedError(
            f"{actor.id} may not decide this; it is for {' or '.join(allowed)}", cause="not_allowed"
        )
    if actor.id in terms["requesters"]:
        raise NotAllowedError(
            f"{actor.id} made this request, so someone else must approve or reject it", cause="own_request"
        )
    if approving and actor.id in terms["approved_by"]:
        raise ConflictError(f"{actor.id} has already approved this; it needs another person", cause="repeat")
    return role or chosen


def check_reason(reason: object) -> None:
    """Raise InvalidInputError unless `reason` is None or a string with a visible character."""
    if reason is None:
        return
    if not isinstance(reason, str):
        raise InvalidInputError(f"reason must be a string, got {type(reason).__name__}", cause="invalid")
    if not any(character.isprintable() and not character.isspace() for character in reason):
        raise InvalidInputError("reason must not be blank", cause="blank_reason")


def can_approve(terms: ApprovalParameters, actor: Actor) -> bool:
    try:
        resolve_deciding_role(terms, actor, approving=True)
    except NotAllowedError, ConflictError:
        return False
    return True
