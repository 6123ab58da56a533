"""The users who may not decide an approval in a lane, or in a run that the lane starts."""

from handrail.runtime import authorization, context, users
from handrail.runtime.frame import Frame


def list_requesters(frame: Frame) -> list[str]:
    """Return the users who started this run or one that it derives from, or sent its event or message."""
    sender = (context.read_nearest_slot(frame, context.EVENT) or {}).get("user_id")
    senders = filter(None, (sender, user.id if (user := users.get_user(frame)) else None))
    return sorted(authorization.get_requesters(frame.lane.root.first).union(senders))
