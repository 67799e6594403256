"""Memory and file descriptors of a whole run, as it goes. All flags go to main.py.

python -m benchmarks.resources --actors 2 --max_seconds 1200
"""

import contextlib
import subprocess
import sys
import time

import psutil

from benchmarks.time_to_score import MAIN

PERIOD_SECONDS = 10


def main():
    run, started = subprocess.Popen([sys.executable, MAIN, *sys.argv[1:]]), time.monotonic()
    print("seconds processes megabytes descriptors")
    while run.poll() is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.wait(PERIOD_SECONDS)
        with contextlib.suppress(psutil.Error):
            launcher = psutil.Process(run.pid)
            processes = [launcher, *launcher.children(recursive=True)]
            # The proportional size counts a page that processes share only once.
            memory = sum(process.memory_full_info().pss for process in processes)
            descriptors = sum(process.num_fds() for process in processes)
            print(
                round(time.monotonic() - started),
                len(processes),
                memory // 10**6,
                descriptors,
                flush=True,
            )
    return run.returncode


if __name__ == "__main__":
    sys.exit(main())
