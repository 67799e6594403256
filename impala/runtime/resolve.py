"""From flags, a config file and a checkpoint to the settings of a run, in that order of rank."""

from collections.abc import Mapping
from typing import Any

from impala.agents import ALGORITHMS
from impala.envs.atari import find_game
from impala.envs.config import atari_settings
from impala.errors import InputError
from impala.machine import find_device
from impala.runtime.config import SHARED_SECTIONS, Settings, all_settings
from impala.settings.fields import Setting, parse_all, settings_of
from impala.settings.yaml_file import read_config

Layer = dict[str, Any]

# They decide the order of the data and of the sums, so an exact resume needs them too.
_INHERITED_IF_DETERMINISTIC = ("actors", "learner_threads")
_CONDITIONS = {
    ("atari", True): "to Atari games",
    ("atari", False): "to --env, not to Atari games",
    ("cuda", True): "to a learner on CUDA",
    ("torso", None): "without --torso",
}


def read_layers(keywords: Mapping[str, Any], config: str | None) -> list[Layer]:
    """The checked settings of the config file and of the flags, lowest rank first."""
    known = all_settings()
    from_file = parse_all(read_config(config), known, f"{config}: ") if config else {}
    return [_spell_out(layer, known) for layer in (from_file, parse_all(keywords, known, ""))]


def _spell_out(layer: Layer, known: dict[str, Setting]) -> Layer:
    """Add what a layer implies, so that it overrides the layers below as a whole."""
    if "game_name" in layer:
        layer["game_name"] = find_game(layer["game_name"])
    if "env" in layer:
        implied = atari_settings(layer["env"]) or {}
        if layer.get("game_name") not in (None, implied.get("game_name")):
            raise InputError("--game_name and --env both name an environment; give one")
        layer = implied | layer
    if "game_name" in layer:
        layer["env"] = None
    if any(known[name].needs == ("optimizer", "rmsprop") for name in layer):
        layer.setdefault("optimizer", "rmsprop")
    return layer


def saved_values(checkpoint: dict[str, Any]) -> Layer:
    values = parse_all(checkpoint["config"], all_settings(), "the checkpoint's settings: ")
    if "algorithm" not in values:
        raise InputError("the checkpoint's settings are incomplete")
    return values


def resolve(layers: list[Layer], checkpoint: dict[str, Any] | None = None) -> Settings:
    saved = saved_values(checkpoint) if checkpoint else {}
    inherited = {
        name: saved[name]
        for name, rules in all_settings().items()
        if name in saved
        and (rules.inherited or (saved["deterministic"] and name in _INHERITED_IF_DETERMINISTIC))
    }
    layers = [inherited, *layers]
    given = {name: value for layer in layers for name, value in layer.items()}
    rank = {name: index for index, layer in enumerate(layers) for name in layer}
    algorithm = given.get("algorithm", "impala")
    known = settings_of(*SHARED_SECTIONS, ALGORITHMS[algorithm].config)
    for name in given.keys() - known.keys():
        if rank[name] > 0:
            raise InputError(f"--{name} does not apply to {algorithm}")

    find_device(given.get("actor_device", "cpu"), "--actor_device")
    facts: dict[str, Any] = {
        "atari": given.get("env") is None,
        "cuda": find_device(given.get("device", "auto"), "--device").type == "cuda",
    }
    for name, rules in known.items():
        facts[name] = given[name] if name in given else _default(rules, facts)

    values = {}
    for name, rules in known.items():
        if rules.needs is None or facts[rules.needs[0]] == rules.needs[1]:
            values[name] = facts[name]
            continue
        # A higher layer may make a lower one's setting moot; any other case is a mistake.
        decider = {"atari": "env", "cuda": "device"}.get(rules.needs[0], rules.needs[0])
        if rank.get(name, 0) >= max(1, rank.get(decider, 0)):
            condition = _CONDITIONS.get(rules.needs, "with --{} {}".format(*rules.needs))
            raise InputError(f"--{name} applies only {condition}")
    settings = Settings.from_values({name: v for name, v in values.items() if v is not None})
    if saved:
        _check_same_agent(Settings.from_values(saved), settings, known)
    return settings


def _default(rules: Setting, facts: dict[str, Any]) -> Any:
    if rules.derive is not None:
        return rules.derive(facts)
    return rules.atari if facts["atari"] and rules.atari is not None else rules.default


def _check_same_agent(old: Settings, new: Settings, known: dict[str, Setting]) -> None:
    differences = [("environment", old.env.name, new.env.name)] + [
        (name, old.values.get(name), new.values.get(name))
        for name, rules in known.items()
        if rules.fixed
    ]
    for name, before, now in differences:
        if before != now:
            raise InputError(
                f"the checkpoint to resume has {name} {before}, not {now}; "
                "to start a new run, give it a --save_path of its own"
            )
