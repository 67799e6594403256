"""Training from Python."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from impala.core.errors import InputError
from impala.core.processes import brief_spinning, exit_if_importing_main

if TYPE_CHECKING:
    from impala.runtime.training import Result


def train(
    *,
    config: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    **settings: Any,
) -> "Result":
    """Train, or resume. The keywords are the command line's flags.

    Args:
        config: a YAML file or the name of a preset, or a list of them in which a later one wins.
        callback: called with each progress row of metrics.jsonl; returning False ends the run.
        settings: the flags. `env`, `env_wrappers`, `torso`, `loss`, `optimizer` and `algorithm`
            also take objects of your own; see docs/extending.md.

    Raises:
        InputError: for wrong settings, before any file is touched.
        RunError: for a failure while running.
        KeyboardInterrupt: after SIGINT or SIGTERM, once the checkpoint is saved.
    """
    exit_if_importing_main()
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function, not {callback!r}")
    with brief_spinning():
        from impala.runtime.training import run_training

    return run_training(settings, config, callback)
