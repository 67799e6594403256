"""Flags that only stand for others. They come from the scripts that this project replaces."""

import os
from dataclasses import dataclass
from typing import Any

from impala.errors import InputError
from impala.settings.fields import setting

FROM_THE_SAVE_PATH = "true"
_FILE_NAME = "checkpoint.pt"


@dataclass(frozen=True)
class Shorthands:
    """Shorthands"""

    checkpoint_dir: str | None = setting(None, f"Save to {_FILE_NAME} in this folder.")
    restore: str | None = setting(
        None, "Resume this file or folder; alone, the save path. It must exist.",
        bare=FROM_THE_SAVE_PATH,
    )  # fmt: skip
    test: bool = setting(False, "Do not train: play the checkpoint once, in a window if possible.")
    gpu: bool = setting(False, "The same as --device cuda.")
    a3c_net: bool = setting(False, "The same as --network shallow.")


def expand_shorthands(layer: dict[str, Any]) -> None:
    def stands_for(shorthand: str, name: str, value: str) -> None:
        if layer.setdefault(name, value) != value:
            raise InputError(f"--{shorthand} and --{name} contradict each other; give one")

    if layer.pop("gpu", False):
        stands_for("gpu", "device", "cuda")
    if layer.pop("a3c_net", False):
        stands_for("a3c_net", "network", "shallow")
    if folder := layer.pop("checkpoint_dir", None):
        stands_for("checkpoint_dir", "save_path", os.path.join(folder, _FILE_NAME))
    if (path := layer.get("restore", FROM_THE_SAVE_PATH)) != FROM_THE_SAVE_PATH:
        is_folder = os.path.isdir(os.path.expanduser(path))
        stands_for("restore", "load_path", os.path.join(path, _FILE_NAME) if is_folder else path)
