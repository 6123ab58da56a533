"""Rejects blocking I/O in a durable function's own code, by means of an audit hook (PEP 578)."""

import asyncio
import os
import sys
import zoneinfo
from functools import cache
from types import FrameType
from typing import Any

from handrail.patterns.durable_function.event_loop import CALL_FIX, ReplayLoop
from handrail.patterns.durable_function.references import is_same_project

_ACTIONS = {
    "time.sleep": "calls time.sleep",
    "open": "opens a file",
    "sqlite3.connect": "opens a database",
    "builtins.input": "reads standard input",
    **dict.fromkeys(("_thread.start_joinable_thread", "_thread.start_new_thread"), "starts a thread"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"), "starts a process"),
    **dict.fromkeys(
        ("os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "os.truncate"),
        "changes the file system",
    ),
    **dict.fromkeys(
        (
            *("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"),
            *("socket.sendmsg", "http.client.send", "smtplib.send"),
        ),
        "uses the network",
    ),
}
# Their I/O is no effect of the function: imports, logs, source lines, finalizers, debuggers and tracing.
_EXEMPT_PACKAGES = frozenset(
    {
        *("importlib", "_frozen_importlib", "_frozen_importlib_external", "logging", "linecache", "warnings"),
        *("_py_warnings", "weakref", "bdb", "pdb", "debugpy", "_pydevd_bundle", "coverage", "opentelemetry"),
    }
)
# Storing or reading a value is Handrail's own work, and may reach the store or run a validator.
_SERIALIZATION_PACKAGE = "handrail.serialization"
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT


@cache
def install_audit_hook() -> None:
    """Install the hook. It cannot be removed, so only a process that runs a durable function has it."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _ACTIONS or not isinstance(loop := asyncio._get_running_loop(), ReplayLoop):
        return
    frames = _list_task_frames(sys._getframe(1))
    if not frames or any(map(_is_exempt, frames)):
        return
    if event == "open" and not arguments[2] & _WRITE_FLAGS:
        # A library may load its data files on first use. zoneinfo does so in C, without a frame.
        if str(arguments[0]).startswith(zoneinfo.TZPATH):
            return
        caller = next((frame for frame in frames if _get_package(frame) != "pathlib"), frames[-1])
        if not is_same_project(caller.f_code.co_filename, loop.workflow_file):
            return
    loop.reject(_ACTIONS[event], "Use ctx.sleep." if event == "time.sleep" else CALL_FIX)


def _list_task_frames(frame: FrameType | None) -> list[FrameType]:
    """Return the frames above the event loop's, innermost first."""
    frames = []
    while frame and frame.f_code is not ReplayLoop.run_until_idle.__code__:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _is_exempt(frame: FrameType) -> bool:
    return (
        _get_package(frame) in _EXEMPT_PACKAGES
        or frame.f_code.co_name == "__del__"
        or str(frame.f_globals.get("__name__")).startswith(_SERIALIZATION_PACKAGE)
    )


def _get_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
