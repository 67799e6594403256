"""`--init_from`: starts a new run's network from another run's weights, wherever they fit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from impala.atari.game import ALL_ACTIONS, load_emulator
from impala.core.arrays import Arrays
from impala.core.console import log
from impala.core.errors import InputError
from impala.envs.spaces import EnvSpec
from impala.experiment.config import Settings
from impala.networks.config import NetworkConfig
from impala.networks.normalizers import centre_with_background
from impala.networks.policy_network import PolicyNetwork
from impala.settings.fields import settings_of
from impala.storage import checkpoint as checkpoints

_DEFAULT_TORSOS = ("smooth", "shallow")


def with_torso_of(path: Path, settings: Settings) -> Settings:
    """Where a default torso was chosen, the one of the two that the checkpoint has."""
    if "network" in settings.given or settings.network.network not in _DEFAULT_TORSOS:
        return settings
    saved = checkpoints.load(path)
    with checkpoints.reading_contents():
        torso = saved["config"].get("network")
    return settings.updated(network=torso) if torso in _DEFAULT_TORSOS else settings


def init_from(path: Path, network: PolicyNetwork, settings: Settings) -> None:
    """Load the layers that fit, and say which those were. None of the checkpoint's code is run."""
    saved = checkpoints.load(path)
    with checkpoints.reading_contents():
        config, spec = saved["config"], EnvSpec.from_dict(saved["env_spec"])
        old, new = dict(saved["network"]), network.state_dict()
        if config.get("keep_background") and not settings.network.keep_background:
            _put_backgrounds_in_means(old, spec)
        _match_tasks(old, new, _tasks(spec, config), _tasks(network.spec, settings.values))
        actions = _joystick(spec, config), _joystick(network.spec, settings.values)
        if all(actions) and actions[0] != actions[1]:
            _match_actions(old, new, *actions)
        elif len(spec.actions.low) != len(network.spec.actions.low):
            old = {name: x for name, x in old.items() if _layer(name) not in ("policy", "head")}

        layers = list(dict.fromkeys(map(_layer, new)))
        misfits = {_layer(k) for k, x in new.items() if k not in old or old[k].shape != x.shape}
        taken = [layer for layer in layers if layer not in misfits]
        differing = ", ".join(
            f"{name} {value}"
            for name, rules in settings_of(NetworkConfig, type(settings.agent)).items()
            if rules.fixed
            and (value := config.get(name, rules.released)) is not None
            and value != settings.values.get(name, value)
        )
        hint = f" It was trained with {differing}." if differing else ""
        if not any(_layer(name) in taken for name, _ in network.named_parameters()):
            raise InputError(f"--init_from: no weights of {path} fit this network.{hint}")
        network.load_state_dict({k: old[k] if _layer(k) in taken else x for k, x in new.items()})
    log.info(f"Took from {path} at step {saved['step']:,}: {', '.join(taken)}")
    log.info(f"Made anew: {', '.join(x for x in layers if x in misfits) or 'nothing'}.{hint}")


def _layer(name: str) -> str:
    """The unit that is taken whole or not at all: a head, the LSTM, or one layer of the encoder."""
    return name.rpartition(".")[0] if name.startswith("encoder.") else name.partition(".")[0]


def _tasks(spec: EnvSpec, values: dict[str, Any]) -> Sequence[str]:
    return spec.tasks or [values.get("env") or values["game_name"]]


def _put_backgrounds_in_means(old: Arrays, spec: EnvSpec) -> None:
    """The network then sees its images as before, and loses the background as the mean moves."""
    for index, part in enumerate(spec.parts):
        layer = f"encoder.inputs.{index}.normalizer"
        if spec.tasks and f"{layer}.flicker" in old:
            mean, gain = old[f"{layer}.mean"], old[f"{layer}.gain"]
            old[f"{layer}.mean"] = centre_with_background(mean, gain, part.scale)


def _match_tasks(old: Arrays, new: Arrays, before: Sequence[str], now: Sequence[str]) -> None:
    """Give each task its own row of the value head and of the pixel statistics."""
    if len(before) == len(now) == 1:
        return
    rows = {_plain_name(task): row for row, task in enumerate(before)}
    sources = [rows.get(_plain_name(task)) for task in now]
    by_task = {"value", *(_layer(name) for name in new if name.endswith(".flicker"))}
    for name in [name for name in old if name in new and _layer(name) in by_task]:
        theirs = old.pop(name).reshape(len(before), -1)
        if theirs.shape[1] * len(now) == new[name].numel() and sources != [None] * len(now):
            old[name] = new[name].clone()
            _copy_rows(theirs, old[name].view(len(now), -1), sources)


def _plain_name(task: str) -> str:
    """The same for every spelling of a game."""
    return task.removeprefix("ALE/").removesuffix("-v5").replace("_", "").lower()


def _joystick(spec: EnvSpec, values: dict[str, Any]) -> list[int]:
    """The console's number for each action of an Atari run. Empty for any other run."""
    if values.get("env") or spec.actions.continuous:
        return []
    if spec.actions.counts == (ALL_ACTIONS,):
        return list(range(ALL_ACTIONS))
    ale, is_full = load_emulator(values["game_name"]), values.get("full_action_space")
    return [x.value for x in (ale.getLegalActionSet() if is_full else ale.getMinimalActionSet())]


def _match_actions(old: Arrays, new: Arrays, before: list[int], now: list[int]) -> None:
    """Give each action the weights of the same joystick position. A new action keeps its own."""
    sources = [before.index(action) if action in before else None for action in now]
    for name in [name for name in old if name in new]:
        # The actions are a head's last rows, and the LSTM's last inputs but for the reward.
        is_input = name == "lstm.weight_ih"
        if not is_input and _layer(name) not in ("policy", "head"):
            continue
        theirs, result = old.pop(name), new[name].clone()
        source, target = (theirs.T, result.T) if is_input else (theirs, result)
        start = len(target) - len(now) - is_input
        if source.shape == (start + len(before) + is_input, *target.shape[1:]):
            rows = [None if row is None else start + row for row in sources]
            _copy_rows(source, target, [*range(start), *rows, *[-1] * is_input])
            old[name] = result


def _copy_rows(source: Any, target: Any, rows: Sequence[int | None]) -> None:
    for index, row in enumerate(rows):
        if row is not None:
            target[index] = source[row]
