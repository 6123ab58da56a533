"""Reusable daemon threads."""

import contextvars
import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_IDLE_SECONDS = 10.0

_idle_queues: list[SimpleQueue[Callable[[], object]]] = []
os.register_at_fork(after_in_child=_idle_queues.clear)


def spawn(work: Callable[[], object]) -> None:
    """Run `work` on a daemon thread. The standard pools would wait at exit for a step that never returns."""
    context = contextvars.copy_context()
    try:
        queue = _idle_queues.pop()
    except IndexError:
        queue = SimpleQueue()
        threading.Thread(target=_process_queue, args=(queue,), name="handrail", daemon=True).start()
    queue.put(lambda: context.run(work))


def _process_queue(queue: SimpleQueue[Callable[[], object]]) -> None:
    while True:
        try:
            queue.get(timeout=_IDLE_SECONDS)()
        except Empty:
            try:
                _idle_queues.remove(queue)
                return
            except ValueError:  # just taken by `spawn`, which is about to enqueue work
                continue
        _idle_queues.append(queue)
