"""Messages for the person at the terminal. They go to stderr, which leaves stdout to results."""

import contextlib
import sys

from tqdm import tqdm


def say(message: str) -> None:
    """Print above the progress bar. A closed terminal or a full disk must not end a run."""
    with contextlib.suppress(OSError):
        tqdm.write(message, file=sys.stderr)
