"""Spawning a process that cannot outlive the launcher.

A child imports this module before PyTorch, so it must stay light.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

MISSING_GUARD_STATUS = 78
MISSING_GUARD = (
    "the actor processes import your script, so it must call impala.train under "
    '`if __name__ == "__main__":`'
)

_PR_SET_PDEATHSIG = 1
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def exit_if_importing_main() -> None:
    """End a child that has reached `train` while it imports a script without a guard."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        os._exit(MISSING_GUARD_STATUS)


def brief_spinning() -> contextlib.AbstractContextManager[None]:
    """If PyTorch is first imported inside, its idle threads soon sleep, unless the user says not.

    By default they spin for milliseconds, and on a busy machine keep each other off the cores.
    """
    chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    return environment({} if chosen else {"GOMP_SPINCOUNT": "1000"})


def import_torch() -> None:
    """Import PyTorch, and spare the garbage collector its many objects, now and at exit."""
    if "torch" not in sys.modules and gc.isenabled():
        gc.disable()
        with brief_spinning():
            importlib.import_module("torch")
        gc.freeze()
        gc.enable()


def spawn(target: Callable[..., None], *args: Any, name: str) -> BaseProcess:
    """`args` must be small: the launcher blocks until they fit in a pipe."""
    import torch.multiprocessing

    context = torch.multiprocessing.get_context("spawn")
    process = context.Process(target=_run, args=(_Tether(), target, args), name=name)
    with environment(ONE_THREAD), _child_environment():
        process.start()
    return process


def end(process: BaseProcess, patience: float = 0.0) -> int:
    """Reap a process, killing it if it is still there after `patience`. Returns its status."""
    process.join(patience)
    process.kill()
    process.join()
    status = process.exitcode or 0
    process.close()
    return status


@contextlib.contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


@contextlib.contextmanager
def _child_environment() -> Iterator[None]:
    resource_tracker.ensure_running()  # its first start would unblock SIGINT again
    # Ctrl-C reaches the whole process group. A child inherits the block, so it never sees one.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    main = vars(sys.modules["__main__"])
    script = main.get("__file__")
    if script and not os.path.isfile(script):  # a script on stdin cannot be imported again
        del main["__file__"]
    try:
        yield
    finally:
        if script:
            main["__file__"] = script
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Tether:
    """Takes effect as it is unpickled, ahead of the arguments whose imports take seconds."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _begin_child, (os.getpid(),)


def _begin_child(parent: int) -> None:
    faulthandler.enable()  # a crash in native code still shows where it happened
    if sys.platform == "linux":  # this also ends a child that is stopped or stuck
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_watch_parent, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)
    import_torch()


def _watch_parent(parent: int) -> None:
    while os.getppid() == parent:
        threading.Event().wait(1)
    os._exit(1)


def _run(_: None, target: Callable[..., None], args: tuple[Any, ...]) -> None:
    target(*args)
