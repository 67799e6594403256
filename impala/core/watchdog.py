"""Supervision of environments that run in this process, where nothing can kill them.

While the main thread is inside an environment, a second thread does what the learner's loop does
for actor processes: it applies the fault table, looks for signals and limits, and keeps logging
and saving. To end the call, it has a signal handler raise an exception inside it.
"""

import bdb
import contextlib
import contextvars
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from impala.core import sentinel
from impala.core.console import log
from impala.core.errors import Interrupted, RunError
from impala.core.supervision import FATAL_ERRORS, LONGEST_TICK, Fault, Health, report_of

T = TypeVar("T")

_TICK_SECONDS = 0.1
_LONG_CALL_SECONDS = 1.0  # from then on the watchdog does the caller's periodic work
_GRACE_SECONDS = 5.0
_WAKE_UP = signal.SIGURG  # ignored by default, and otherwise unused
# Functions that change the rules while they are on the stack.
_DEBUGGER_PROMPTS = {"interaction", "do_wait_suspend"}  # pdb's and pydevd's: no clock runs
_CLOSING = {"close", "close_environments"}  # only a hang ends the call, or a simulator may be left


class LimitReached(BaseException):
    """Ends a supervised call because one of the run's limits, named by the text, is reached."""


class _Abort(BaseException):
    """Raised inside the environment. An `except Exception` there does not stop it."""


class Watchdog:
    """Runs calls under supervision. `on_signal` hears of signals, and `check` raises after one."""

    def __init__(self, on_signal: Callable[[int], None], check: Callable[[], None]) -> None:
        self._on_signal, self._check = on_signal, check
        self.heartbeats = 0
        self._periodic: Callable[[], None] = lambda: None
        self._rescue: Callable[[], None] = lambda: None
        self._lock = threading.Lock()  # held during a tick, so that no call returns meanwhile
        self._health: Health | None = None  # set while a call is under way
        self._error: BaseException | None = None  # why that call must end
        self._periodic_error: BaseException | None = None
        self._inside = self._running = False
        self._seconds = self._overdue = 0.0
        self._cleanup = contextlib.ExitStack()

    def heartbeat(self) -> None:
        """Call this whenever an environment has answered."""
        self.heartbeats += 1
        self._abort_if_due()

    def attempt(self, health: Health, work: Callable[[], T]) -> T:
        """Call `work`. Raises Fault if it crashes or hangs, and RunError after too many faults."""
        try:
            return self._call(health, work)
        except (Fault, bdb.BdbQuit, *FATAL_ERRORS):
            raise
        except (Exception, SystemExit) as error:
            if self.came_from_periodic_work(error):
                raise
            raise Fault(health.died(1, report_of(error)["error"])) from error

    def came_from_periodic_work(self, error: BaseException) -> bool:
        """Whether `attempt` raised this on behalf of `periodic`, and not of the environment."""
        return error is self._periodic_error

    def retry(self, health: Health, work: Callable[[], T]) -> T:
        """Call `work` again after each fault, until it succeeds or has failed too often."""
        while True:
            health.begin(self.heartbeats)
            try:
                return self.attempt(health, work)
            except Fault as fault:
                log.info(f"Restarting {health.name}, which {fault}")

    def close_environments(self, close: Callable[[], None], timeout: float) -> None:
        """Call `close`. A first signal does not cut it short, and a failure is only a warning."""
        health = Health("the environment", timeout)
        health.begin(self.heartbeats - 1)  # as if after a heartbeat: this is no start-up
        try:
            self.attempt(health, close)
        except (Fault, *FATAL_ERRORS) as error:
            log.warning(f"The environment did not close properly: {error}")

    @contextlib.contextmanager
    def meanwhile(
        self, periodic: Callable[[], None], rescue: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Set what the watchdog's thread does during a long call.

        Args:
            periodic: called ten times a second. What it raises ends the call.
            rescue: called before the process exits because the call cannot be interrupted.
        """
        before, self._periodic, self._rescue = (self._periodic, self._rescue), periodic, rescue
        try:
            yield
        finally:
            self._periodic, self._rescue = before

    def stop(self) -> None:
        """End the thread. The next call starts it again."""
        self._running = False
        self._cleanup.close()

    def _call(self, health: Health, work: Callable[[], T]) -> T:
        if not self._running:
            self._start()
        self._error, self._seconds, self._overdue = None, 0.0, 0.0
        self._health = health
        try:
            try:
                self._inside = True
                result = work()
            finally:
                self._inside = False
        except BaseException:
            if self._error is None:  # otherwise the environment may have wrapped the abort
                raise
        finally:
            with self._lock:
                self._inside, self._health = False, None
        if self._error is not None:
            raise self._error
        self.heartbeats += 1
        return result

    def _abort_if_due(self, *_: Any) -> None:
        # Not while the call is handling an abort: that is when it closes its environments.
        if self._error is not None and self._inside and not isinstance(sys.exception(), _Abort):
            raise _Abort

    def _start(self) -> None:
        self._running, self._caller, self._signals = True, threading.get_ident(), None
        self._in_main_thread = threading.current_thread() is threading.main_thread()
        if self._in_main_thread:
            before = signal.signal(_WAKE_UP, self._abort_if_due)
            self._cleanup.callback(signal.signal, _WAKE_UP, before or signal.SIG_DFL)
            self._signals = self._cleanup.enter_context(_sentinel())
        done = threading.Event()
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._watch, done), daemon=True
        )
        thread.start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(done.set)

    def _watch(self, done: threading.Event) -> None:
        last = time.monotonic()
        while not done.wait(_TICK_SECONDS):
            elapsed, last = time.monotonic() - last, time.monotonic()
            with self._lock:
                if self._health is not None:
                    self._tick(self._health, min(elapsed, LONGEST_TICK))

    def _tick(self, health: Health, seconds: float) -> None:
        functions = {frame.f_code.co_name for frame, _ in _stack_of(self._caller)}
        if functions & _DEBUGGER_PROMPTS:
            return
        closing = bool(functions & _CLOSING)
        # Python runs no handler while the main thread is in native code, so ask the sentinel.
        with contextlib.suppress(BlockingIOError):
            for number in os.read(self._signals, 256) if self._signals else b"":
                self._on_signal(number)
        self._seconds += seconds
        if self._error is not None:
            self._overdue += seconds
            self._exit_if_stuck(health, closing)
            return
        try:
            if not closing:
                self._check()
                if self._seconds > _LONG_CALL_SECONDS:
                    self._do_periodic_work()
            if reason := health.observe(seconds, self.heartbeats, waiting=False, stopped=False):
                raise Fault(f"{reason}, in\n{self._where()}")
        except BaseException as error:
            self._error = error
            if self._in_main_thread:
                signal.pthread_kill(self._caller, _WAKE_UP)

    def _do_periodic_work(self) -> None:
        try:
            self._periodic()
        except BaseException as error:
            self._periodic_error = error
            raise

    def _exit_if_stuck(self, health: Health, closing: bool) -> None:
        """The last resort for native code that does not return: save, and end the process."""
        status, patience = 1, max(_GRACE_SECONDS, health.timeout / 2)
        try:
            self._check()
        except Interrupted as interrupt:
            status, patience = 128 + interrupt.signal_number, _GRACE_SECONDS
        if self._overdue <= max(patience, closing * health.timeout) or not self._in_main_thread:
            return
        try:
            log.warning(
                f"The environment does not answer and cannot be interrupted, in\n{self._where()}\n"
                "So the process ends here. If it is only slow, raise --actor_timeout."
            )
            with contextlib.suppress(RunError):
                self._rescue()
        finally:
            os._exit(status)

    def _where(self) -> str:
        innermost = reversed(_stack_of(self._caller)[:3])
        return "".join(traceback.StackSummary.extract(innermost).format()).rstrip()


def _stack_of(thread: int) -> list[tuple[FrameType, int]]:
    """Another thread's frames and line numbers, the innermost first."""
    # Python 3.11 can collect garbage inside `f_back`. A finalizer then lets the other thread
    # leave the frame that is being read, and the process crashes.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return list(traceback.walk_stack(sys._current_frames()[thread]))
    finally:
        if collecting:
            gc.enable()


@contextlib.contextmanager
def _sentinel() -> Iterator[int]:
    """Start the sentinel, and yield a descriptor from which the signals' numbers can be read."""
    command, pipe = [sys.executable, "-I", "-S", sentinel.__file__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as process:
        assert process.stdin and process.stdout
        for end in (process.stdin, process.stdout):
            os.set_blocking(end.fileno(), False)
        before = signal.set_wakeup_fd(process.stdin.fileno(), warn_on_full_buffer=False)
        try:
            yield process.stdout.fileno()
        finally:
            signal.set_wakeup_fd(before)
            process.kill()
