"""Watching a run's processes from outside. The tests use this too."""

import contextlib
import time

import psutil


def wait_for(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s")
        time.sleep(pause)
    return result


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def actors_of(pid):
    actors = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            actors += [child] * ("--multiprocessing-fork" in child.cmdline())
    return actors
