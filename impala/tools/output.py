"""What the tools share: the checkpoint flag, and output files that appear whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from impala.errors import InputError
from impala.runtime.run_files import absolute, require_writable
from impala.settings.fields import setting


@dataclass(frozen=True)
class FromCheckpoint:
    load_path: str = setting("checkpoint.pt", "The checkpoint.")


def check_output(name: str, flag: str, suffixes: tuple[str, ...]) -> Path:
    """The suffix also keeps a slip of the hand from overwriting a checkpoint."""
    if Path(name).suffix.lower() not in suffixes:
        raise InputError(f"{flag} must end in {' or '.join(suffixes)}, not {name!r}")
    require_writable(path := absolute(name), flag)
    return path


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A temporary name that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
