"""The settings that choose a run's environment, or its several tasks."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from impala.atari import game as atari
from impala.atari.atari57 import SCORES
from impala.atari.gymnasium_ids import atari_settings, game_of, keyword_settings
from impala.core.errors import InputError
from impala.core.user_code import NamedCode
from impala.settings.fields import parse_all, setting, settings_of

ON_ATARI, OFF_ATARI = ("atari", True), ("atari", False)


@dataclass(frozen=True)
class EnvConfig:
    """Environment"""

    game_name: str = setting(
        "breakout", "Atari game in any spelling, such as SpaceInvaders; several as pong,breakout; "
        "or atari57.",
        fixed=True, needs=ON_ATARI,
    )  # fmt: skip
    env: str | None = setting(
        None, "Gymnasium id, module:Id, or module:factory() for a function of your own; "
        "several as A,B.",
        aliases=("e", "env_name"), fixed=True, code_suffix="()",
    )  # fmt: skip
    env_kwargs: dict[str, Any] = setting(
        {}, "Keyword arguments for the environment, as YAML or JSON.", needs=OFF_ATARI
    )
    env_wrappers: tuple[str, ...] = setting(
        (), "Wrappers as module:name, innermost first. On Atari they wrap the preprocessed game.",
        code_suffix="",
    )  # fmt: skip
    action_mask: bool = setting(
        False, 'Play only what info["action_mask"], or else action_masks(), allows.', fixed=True
    )
    log_info: tuple[str, ...] = setting((), "Keys of each episode's last info to log as info/KEY.")
    unbounded_images: bool = setting(
        False, "Take a Box for an image by its shape alone, even if it has no bounds.",
        fixed=True, needs=OFF_ATARI, released=True,
    )  # fmt: skip
    drop_observations: tuple[str, ...] = setting(
        (), "Parts of a Dict or Tuple observation to leave out, such as mission,goal.text.",
        fixed=True, needs=OFF_ATARI,
    )  # fmt: skip
    sticky_actions: float = setting(
        0.0, "Chance that a frame repeats the previous action.", low=0, high=1, needs=ON_ATARI
    )
    terminal_on_life_loss: bool = setting(
        True, "Tell the learner of each lost life, as if the episode had ended.", needs=ON_ATARI
    )
    atari_mode: int | None = setting(None, "One of the game's own modes.", low=0, needs=ON_ATARI)
    atari_difficulty: int | None = setting(
        None, "One of the game's own difficulties.", low=0, needs=ON_ATARI
    )
    full_action_space: bool = setting(
        False, "All 18 actions instead of the game's own set.", fixed=True, needs=ON_ATARI
    )
    pad_actions: bool = setting(
        True, "Make a full action space 18 wide even in skiing and lost_luggage, which allow only "
        "9 actions. The others then do nothing.",
        fixed=True, needs=("full_action_space", True), released=False,
    )  # fmt: skip
    noop_init: int = setting(
        atari.MAX_NOOPS, "A game starts with up to this many idle frames.",
        low=0, high=10_000, needs=ON_ATARI,
    )  # fmt: skip
    stack_images: int = setting(
        atari.STACK, "Frames in an observation.", low=1, high=16, fixed=True, needs=ON_ATARI
    )
    image_dim: int = setting(
        atari.SIDE, "Their height and width.", low=16, high=160, fixed=True, needs=ON_ATARI
    )
    atari_obs_type: str = setting(
        "grayscale", "What the agent sees: grey frames, colour frames, or the console's memory.",
        choices=("grayscale", "rgb", "ram"), fixed=True, needs=ON_ATARI,
    )  # fmt: skip
    atari_frame_skip: int = setting(
        atari.FRAME_SKIP, "Frames for which each action is held.",
        low=1, high=1000, fixed=True, needs=ON_ATARI,
    )  # fmt: skip
    atari_max_frames: int = setting(
        atari.MAX_FRAMES, "A game is cut off after this many frames; 0 is never.",
        low=0, high=2**31 - 1, needs=ON_ATARI,
    )  # fmt: skip
    atari_continuous: bool = setting(
        False, "Act with the joystick's radius, angle and button, as real numbers.",
        fixed=True, needs=ON_ATARI,
    )  # fmt: skip
    atari_continuous_threshold: float = setting(
        0.5, "How far a continuous joystick must move to count.", low=0, high=1, needs=ON_ATARI
    )

    @property
    def is_atari(self) -> bool:
        return self.env is None

    @property
    def name(self) -> str:
        return str(self.env or self.game_name)

    @property
    def tasks(self) -> dict[str, "EnvConfig"]:
        """The settings of each task, by its name as given. An ordinary run has one."""
        if self.env is not None:
            names, field = _split(self.env), "env"
        else:
            names, field = _split(self.game_name), "game_name"
        if len(names) == 1:
            return {str(names[0]): self}
        tasks: dict[str, EnvConfig] = {}
        for name in names:
            value: Any = {field: game_of(name) if self.is_atari else name}
            # Two lambdas have the same name.
            label = f"{name}#{len(tasks) + 1}" if name in tasks else str(name)
            tasks[label] = dataclasses.replace(self, **value)
        return tasks


def _split(text: str) -> list[str]:
    """The names in a list of tasks. A comma inside brackets separates nothing."""
    if isinstance(text, NamedCode):
        return [text]
    names = getattr(text, "names", None) or [
        name.strip() for name in re.split(r""",(?![^(\[{]*[)\]}])""", text)
    ]
    return [x for name in names for x in (SCORES if name.lower() == "atari57" else [name])]


def spell_out_environment(layer: dict[str, Any]) -> dict[str, Any]:
    """One layer of settings, with all that its name for the environment implies."""
    if "game_name" in layer:
        layer["game_name"] = _spell_games(layer["game_name"])
    if "env" in layer:
        implied = _implied_by_ids(layer["env"])
        if layer.get("game_name") not in (None, implied.get("game_name")):
            raise InputError("--game_name and --env both name an environment; give one")
        if implied:
            layer = implied | spell_out_atari_keywords(layer)
    if "game_name" in layer:
        layer = spell_out_atari_keywords(layer) | {"env": None}
        if len(_split(layer["game_name"])) > 1:
            layer.setdefault("full_action_space", True)
            for name in ("full_action_space", "pad_actions"):
                if not layer.get(name, True):
                    raise InputError(f"several games share all 18 actions; leave --{name} out")
    return layer


def _spell_games(text: str) -> str:
    """One game by its ROM's name. Several keep their spelling, which names them in the logs."""
    names = _split(text)
    _require_distinct(text, [game_of(name) for name in names])
    if len(names) == 1:
        return game_of(names[0])
    return "atari57" if names == list(SCORES) else ",".join(names)


def _require_distinct(text: str, names: list[str]) -> None:
    for index, name in enumerate(names):
        if not name:
            raise InputError(f"{text!r} has an empty name")
        if name in names[:index] and not isinstance(name, NamedCode):
            raise InputError(f"{text} names {name} twice")


def _implied_by_ids(text: str) -> dict[str, Any]:
    """The settings that `--env` stands for if it names Atari games, and else none."""
    names = _split(text)
    _require_distinct(text, names)
    if "atari57" in text.lower().replace(" ", "").split(","):
        raise InputError("atari57 is a list of games; give it to --game_name")
    # What an id leaves at its default must not override a config file.
    usual = EnvConfig(sticky_actions=-1.0, game_name="")
    implied = []
    for name in names:
        values = _checked(atari_settings(name) or {}, f"{name}: ")
        implied.append({key: x for key, x in values.items() if x != getattr(usual, key)})
    if len(names) == 1 or not any(implied):
        return implied[0]
    shared = implied[0] | {"game_name": text}
    for name, values in zip(names, implied, strict=True):
        if values | {"game_name": text} != shared:
            raise InputError(
                f"{names[0]} and {name} differ in their spaces or their Atari protocol; "
                "tasks share both"
            )
    return shared | {"game_name": _spell_games(text)}


def spell_out_atari_keywords(layer: dict[str, Any]) -> dict[str, Any]:
    """A layer of an Atari run's settings, with its `env_kwargs` replaced by what they stand for."""
    layer = dict(layer)
    implied = _checked(keyword_settings(layer.pop("env_kwargs", {})), "--env_kwargs: ")
    for name, value in implied.items():
        if layer.setdefault(name, value) != value:
            raise InputError(f"--env_kwargs and --{name} contradict each other; give one")
    return layer


def _checked(values: dict[str, Any], source: str) -> dict[str, Any]:
    values = parse_all(values, settings_of(EnvConfig), source)
    if "game_name" in values:
        values["game_name"] = atari.find_game(values["game_name"])
    return values


def count_games(run: dict[str, Any]) -> int:
    """How many Atari games a run plays, for the defaults that depend on it. Off Atari it is 1."""
    return len(EnvConfig(game_name=run["game_name"]).tasks) if run["atari"] else 1
