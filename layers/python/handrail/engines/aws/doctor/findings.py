"""The result of one check."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from botocore.exceptions import BotoCoreError, ClientError

from handrail.engines.aws.doctor.fixes import suggest_fix
from handrail.errors import HandrailError


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "failed", "skipped"]
    seconds: float
    detail: str = ""  # for a failure, its cause
    fix: str | None = None


class CheckFailedError(Exception):
    """A check found the fault `cause`. `fix` defaults to the one for that message."""

    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(cause)
        self.fix = fix


class CheckSkippedError(Exception):
    """The stack lacks what a check needs."""


def run_check(name: str, check: Callable[[], str | None]) -> Finding:
    """Call `check`, which returns an optional detail, and convert its outcome to a finding."""
    started = time.monotonic()
    try:
        detail = check()
    except CheckSkippedError as error:
        return Finding(name, "skipped", 0, str(error))
    except (CheckFailedError, HandrailError, BotoCoreError, ClientError, OSError) as error:
        fix = getattr(error, "fix", None) or suggest_fix(str(error))
        return Finding(name, "failed", time.monotonic() - started, str(error), fix)
    return Finding(name, "ok", time.monotonic() - started, detail or "")
