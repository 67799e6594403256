"""Messages for the person at the terminal. They go to stderr, which leaves stdout to results."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar

from tqdm import tqdm

SILENT = ContextVar("silent", default=False)


def say(message: str) -> None:
    """Print above the progress bar. A closed terminal or a full disk must not end a run."""
    if not SILENT.get():
        with contextlib.suppress(OSError):
            tqdm.write(message, file=sys.stderr)


@contextlib.contextmanager
def silenced(silent: bool) -> Iterator[None]:
    token = SILENT.set(silent)
    try:
        yield
    finally:
        SILENT.reset(token)
