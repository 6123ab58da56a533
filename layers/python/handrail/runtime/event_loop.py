"""The process's one event loop, which a blocking coroutine cannot stall.

There is one loop so that clients and locks which bind to a loop can be shared by all steps. The loop's thread
only does I/O and timers: it passes each callback of a step to that step's own thread, and waits for it. So
callbacks run one at a time, as asyncio promises, until one blocks. The loop then stops waiting and serves the
other steps, and defers the blocked step's further callbacks until that one returns.
"""

import asyncio
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextvars import Context, ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, override

from handrail.runtime.contention import get_timeout_clock
from handrail.runtime.thread_pool import spawn

_POLL_SECONDS = 0.005
_BLOCKED_POLL_COUNT = 4
_DELAYED_POLL_WEIGHT = 0.2
_MAX_EXECUTOR_THREADS = 32

_CURRENT_RUNNER: ContextVar[_Runner | None] = ContextVar("coroutine_runner", default=None)


class _DaemonExecutor(Executor):
    """One step's default executor. `ThreadPoolExecutor` would block the process's exit on a hung call."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._thread_count = 0
        self._condition = threading.Condition()

    @override
    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._condition:
            self._queue.append((future, partial(function, *args, **kwargs)))
            if self._thread_count < _MAX_EXECUTOR_THREADS:
                spawn(self._drain_queue)
                self._thread_count += 1
        return future

    def wait_until_idle(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._thread_count)

    def _drain_queue(self) -> None:
        while True:
            with self._condition:
                if not self._queue:
                    self._thread_count -= 1
                    self._condition.notify_all()
                    return
                future, call = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)


class _EventLoop(asyncio.SelectorEventLoop):
    _ready: deque[asyncio.Handle]

    def __init__(self) -> None:
        super().__init__()
        self.set_debug(False)  # debug mode rejects calls from the steps' threads
        self.blocked_counts: Counter[object] = Counter()  # by the code object of the blocked coroutine
        self.call_soon(self._save_asyncgen_hooks)

    @override
    def call_soon[*Ts](
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.Handle:
        if context and (runner := context.get(_CURRENT_RUNNER)):
            return super().call_soon(runner.dispatch, partial(context.run, callback, *args))
        return super().call_soon(callback, *args, context=context)

    @override
    def call_at[*Ts](
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.TimerHandle:
        runner = getattr(_thread_state, "runner", None)
        if not runner:
            return super().call_at(when, callback, *args, context=context)
        with runner.mutex:
            if not runner.is_blocked:
                return super().call_at(when, callback, *args, context=context)
        # The loop is running concurrently, and its timer heap is not thread-safe.
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        self.call_soon_threadsafe(super().call_at, when, lambda: None if timer.cancelled() else timer._run())
        return timer

    @override
    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        if runner := task.get_context().get(_CURRENT_RUNNER):
            runner.track_task(task)
        return task

    @override
    def run_in_executor[*Ts, T](
        self, executor: Executor | None, func: Callable[[*Ts], T], *args: *Ts
    ) -> asyncio.Future[T]:
        if executor is None and (runner := _CURRENT_RUNNER.get()):
            executor = runner.executor = runner.executor or _DaemonExecutor()
        return super().run_in_executor(executor, func, *args)

    def _save_asyncgen_hooks(self) -> None:
        self.asyncgen_hooks = sys.get_asyncgen_hooks()


class _Runner:
    """Runs one coroutine, and the tasks that it creates, on the thread that calls `run_coroutine`."""

    def __init__(self, loop: _EventLoop, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.executor: _DaemonExecutor | None = None
        self.mutex = threading.Lock()
        self.is_blocked = False
        self._loop, self._coroutine = loop, coroutine
        self._code = getattr(coroutine, "cr_code", None)
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._deferred: deque[Callable[[], object]] = deque()
        self._returned = threading.Lock()  # released once for each callback that returns in time
        self._returned.acquire()
        self._is_finished = False
        self._unfinished_tasks: set[asyncio.Task[Any]] = set()
        self._ended_tasks: SimpleQueue[None] | None = None  # set by a timeout, which waits for them

    def run_until_complete(self, timeout: float) -> Any:
        context = copy_context()
        context.run(_CURRENT_RUNNER.set, self)
        self._loop.call_soon_threadsafe(self._start_task, context)
        get_time = get_timeout_clock()
        deadline = get_time() + timeout
        while (seconds_left := deadline - get_time()) > 0:
            try:
                job = self._jobs.get(timeout=seconds_left)
            except Empty:
                continue
            if not job:
                return self._task.result()
            job()
        # The attempt is alive until its cleanup, the tasks that it created and its `to_thread` calls end.
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())
        while job := self._jobs.get():
            job()
        self._ended_tasks = SimpleQueue()
        while self._unfinished_tasks:
            self._ended_tasks.get()
        if self.executor:
            self.executor.wait_until_idle()
        if self._task.cancelled():
            raise TimeoutError(f"no result within {timeout:g} s")
        return self._task.result()

    def track_task(self, task: asyncio.Task[Any]) -> None:
        self._unfinished_tasks.add(task)
        task.add_done_callback(self._untrack_task, context=Context())

    def dispatch(self, callback: Callable[[], object]) -> None:
        """On the loop's thread: have `callback` run, and wait until it returns or blocks."""
        if self.is_blocked:
            self._deferred.append(callback)
            return
        # A task that outlives the coroutine has lost its thread.
        (spawn if self._is_finished else self._jobs.put)(partial(self._run_callback, callback))
        polls_left: float = 1 if self._loop.blocked_counts[self._code] else _BLOCKED_POLL_COUNT
        while polls_left > 0:
            started = monotonic()
            if self._returned.acquire(timeout=_POLL_SECONDS):
                return
            # A delayed wake-up means contention for the GIL or the CPU, which also delays a correct callback.
            polls_left -= 1 if monotonic() - started < _POLL_SECONDS * 1.5 else _DELAYED_POLL_WEIGHT
        with self.mutex:
            if not self._returned.acquire(blocking=False):
                self.is_blocked = True
                self._loop.blocked_counts[self._code] += 1

    def _run_callback(self, callback: Callable[[], object]) -> None:
        previous_hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(*self._loop.asyncgen_hooks)
        asyncio._set_running_loop(self._loop)
        _thread_state.runner = self
        try:
            callback()
        except SystemExit, KeyboardInterrupt:
            pass  # a task stores these for whoever awaits it, and then raises them again to stop the loop
        except BaseException as error:
            self._loop.call_exception_handler({"message": "Exception in a callback", "exception": error})
        finally:
            _thread_state.runner = None
            asyncio._set_running_loop(None)
            sys.set_asyncgen_hooks(*previous_hooks)
            with self.mutex:
                if self.is_blocked:
                    self._loop.call_soon_threadsafe(self._dispatch_deferred)
                else:
                    # If only `_untrack_task` is ready, waiting for it would just cost two thread switches.
                    if self._task.done() and len(self._loop._ready) == 1:
                        self._finish()
                    self._returned.release()

    def _dispatch_deferred(self) -> None:
        self.is_blocked = False
        self._loop.blocked_counts -= Counter([self._code])
        while self._deferred and not self.is_blocked:
            self.dispatch(self._deferred.popleft())

    def _start_task(self, context: Context) -> None:
        self._task = self._loop.create_task(self._coroutine, context=context)

    def _untrack_task(self, task: asyncio.Task[Any]) -> None:
        self._unfinished_tasks.remove(task)
        if self._ended_tasks:
            self._ended_tasks.put(None)
        if task is self._task:
            self._finish()

    def _finish(self) -> None:
        self._is_finished = True
        self._jobs.put(None)


_thread_state = threading.local()
_loops_by_pid: dict[int, _EventLoop] = {}
_start_mutex = threading.Lock()


def run_coroutine[T](coroutine: Coroutine[Any, Any, T], timeout: float) -> T:
    """Run `coroutine` on the process's event loop, and block until it ends.

    Args:
        coroutine: The coroutine to run.
        timeout: Seconds after which it is cancelled.

    Returns:
        The coroutine's result, also if it ignored the cancellation.

    Raises:
        TimeoutError: The coroutine was cancelled after `timeout` seconds, and has ended.
    """
    run = partial(_Runner(_get_loop(), coroutine).run_until_complete, timeout)
    if asyncio._get_running_loop():  # a thread can be inside only one task at a time
        return _DaemonExecutor().submit(run).result()  # type: ignore[no-any-return]
    return run()  # type: ignore[no-any-return]


def _get_loop() -> _EventLoop:
    if (pid := os.getpid()) not in _loops_by_pid:
        with _start_mutex:
            if pid not in _loops_by_pid:
                loop = _loops_by_pid[pid] = _EventLoop()
                threading.Thread(target=loop.run_forever, name="handrail-async", daemon=True).start()
    return _loops_by_pid[pid]
