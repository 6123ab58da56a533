"""The user for whom a lane works: the one that a pattern put in its slot, or else who started the run."""

from handrail.journal.header import RecordedActor
from handrail.journal.records import Actor
from handrail.runtime.frame import Frame

USER = "!user"  # the slot whose payload has a result of `serialize_user` under "user"


def serialize_user(actor: Actor | RecordedActor | None) -> dict[str, str] | None:
    fields = actor.to_audit_fields() if isinstance(actor, Actor) else actor.stored if actor else {}
    return {key: value for key, value in fields.items() if key in ("id", "role")} or None


def parse_user(stored: dict[str, str] | None) -> Actor | None:
    if not stored:
        return None
    role = stored.get("role")
    return Actor(stored["id"], (role,) if role else (), role)


def get_user(frame: Frame) -> Actor | None:
    for lane in frame.iter_ancestry():
        if USER in lane.cursor.slots:
            return parse_user(lane.get_payload(lane.cursor.slots[USER]).decode().get("user"))
    return parse_user(serialize_user(frame.lane.root.first.fields.actor))
