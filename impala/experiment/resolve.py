"""Resolves a run's settings from flags, config files and a checkpoint, in that order of rank."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from impala.agents import find_algorithm, name_algorithm
from impala.agents.contracts import Algorithm
from impala.core.devices import find_device
from impala.core.errors import InputError
from impala.core.machine import usable_cores
from impala.core.signals import supervised
from impala.envs.config import (
    EnvConfig,
    spell_out_atari_keywords,
    spell_out_environment,
)
from impala.envs.inspection import inspect_env
from impala.envs.spaces import EnvSpec
from impala.experiment import config as configs
from impala.experiment.config import Settings, Shorthands, all_settings, settings_for_algorithm
from impala.settings.fields import Setting, names_and_aliases, parse_all, settings_of, spelled
from impala.settings.yaml_file import read_configs

Layer = dict[str, Any]

# They decide the order of the data and how sums are rounded, so an exact resume needs them too.
_INHERITED_IF_DETERMINISTIC = ("actors", "learner_threads", "bf16")
_CONDITIONS = {
    ("atari", True): "to Atari games",
    ("atari", False): "to --env, not to Atari games",
    ("cuda", True): "to a learner on CUDA",
    ("lstm", True): "with --lstm",
    ("torso", None): "without --torso",
}


def read_layers(keywords: Mapping[str, Any], config: Any) -> list[Layer]:
    """The checked settings of each config file and then of the flags, lowest rank first."""
    files = read_configs(config)
    known = all_settings(run_settings(keywords, files).get("algorithm", "impala"))
    layers = [parse_all(values, known, source) for source, values in _sources(keywords, files)]
    for layer in layers:
        expand_shorthands(layer)
    # A layer gets all that it implies, so that it overrides the layers below as a whole.
    return [spell_out_environment(layer) for layer in layers]


def run_settings(keywords: Mapping[str, Any], config: Any) -> Layer:
    """Only the given settings of `RunConfig`, which can be read before the algorithm is known."""
    known = settings_of(configs.RunConfig, Shorthands)
    names, layers = names_and_aliases(known), []
    for source, values in _sources(keywords, config):
        layers.append(
            parse_all({k: x for k, x in values.items() if spelled(k) in names}, known, source)
        )
        expand_shorthands(layers[-1])
    return merged(layers)


def _sources(keywords: Mapping[str, Any], config: Any) -> list[tuple[str, Layer]]:
    flags = {k: name_algorithm(x) if isinstance(x, Algorithm) else x for k, x in keywords.items()}
    files = [(f"{file.name}: ", file.values) for file in read_configs(config)]
    return [*(files or [("", {})]), ("", flags)]


def merged(layers: Sequence[Layer]) -> Layer:
    """All the layers in one, in which a later one wins."""
    return {name: value for layer in layers for name, value in layer.items()}


def parse_settings(values: Mapping[str, Any], source: str = "") -> Layer:
    """Check a whole run's settings, by the rules of the algorithm that they name."""
    named = run_settings({"algorithm": values.get("algorithm")}, None)
    return parse_all(_sources(values, None)[-1][1], all_settings(**named), source)


def expand_shorthands(layer: dict[str, Any]) -> None:
    """Replace the flags that only stand for others, in place."""

    def stands_for(shorthand: str, name: str, value: str) -> None:
        if layer.setdefault(name, value) != value:
            raise InputError(f"--{shorthand} and --{name} contradict each other; give one")

    if layer.pop("gpu", False):
        stands_for("gpu", "device", "cuda")
    if layer.pop("a3c_net", False):
        stands_for("a3c_net", "network", "shallow")
    if folder := layer.pop("run_dir", None):
        stands_for("run_dir", "save_path", os.path.join(folder, configs.CHECKPOINT_NAME))
        stands_for("run_dir", "logdir", folder)
    if folder := layer.pop("checkpoint_dir", None):
        stands_for("checkpoint_dir", "save_path", os.path.join(folder, configs.CHECKPOINT_NAME))
    if (path := layer.get("restore", configs.FROM_THE_SAVE_PATH)) != configs.FROM_THE_SAVE_PATH:
        is_folder = os.path.isdir(os.path.expanduser(path))
        stands_for(
            "restore",
            "load_path",
            os.path.join(path, configs.CHECKPOINT_NAME) if is_folder else path,
        )


def saved_values(checkpoint: dict[str, Any], algorithm: Any = None) -> Layer:
    """A checkpoint's settings. `algorithm` stands in for one that cannot be found by its name."""
    values = checkpoint["config"] | ({"algorithm": algorithm} if algorithm else {})
    if "algorithm" not in values:
        raise InputError("the checkpoint's settings are incomplete")
    values = parse_settings(values, "the checkpoint's settings: ")
    skipped = {*checkpoint.get("unset", ()), *find_algorithm(values["algorithm"]).fixed}
    skipped.discard("bf16")  # a CPU run that left it unset computed in float32
    known = settings_for_algorithm(values["algorithm"])
    facts = values | {"atari": values.get("env") is None}
    released = {
        name: x.released
        for name, x in known.items()
        if x.released is not None and (x.needs is None or facts.get(x.needs[0]) == x.needs[1])
    }
    return {name: x for name, x in released.items() if name not in skipped} | values


def first_look(env: EnvConfig, run: configs.RunConfig) -> EnvSpec:
    """Open the environment once to see its spaces. Signals and time limits hold meanwhile."""
    return supervised(partial(inspect_env, env), run.actor_timeout, run.max_seconds)


class _Facts(dict[str, Any]):
    """What a default may be derived from. The environment is only opened if one asks about it."""

    spec: EnvSpec | None = None

    def __missing__(self, name: str) -> bool:
        if name == "control":
            return bool(self["continuous"] and not self["images"])
        if name not in ("continuous", "images"):
            raise KeyError(name)
        self.spec = self.spec or first_look(
            configs.section_from(EnvConfig, self), configs.section_from(configs.RunConfig, self)
        )
        if name == "continuous":
            return bool(self.spec.actions.low)
        return any(part.kind == "image" for part in self.spec.parts)


def _is_control(checkpoint: dict[str, Any]) -> bool:
    facts = _Facts()
    facts.spec = EnvSpec.from_dict(checkpoint["env_spec"])
    return bool(facts["control"])


def _inherited(saved: Layer, chosen: set[str], deterministic: bool) -> Layer:
    """What a resumed run takes from its checkpoint."""
    return {
        name: saved[name]
        for name, rules in all_settings(saved["algorithm"]).items()
        if name in saved
        and (rules.inherited or (saved["deterministic"] and name in _INHERITED_IF_DETERMINISTIC))
        and (deterministic or name in chosen or not rules.follows_machine)
    }


def resolve(
    layers: list[Layer], checkpoint: dict[str, Any] | None = None, only_check: bool = False
) -> Settings:
    """The settings of a run that is given `layers`, and that resumes `checkpoint` if any.

    With `only_check` no environment is opened, so the defaults that follow its spaces are guesses.
    """
    asked = merged(layers)
    algorithm = asked.get("algorithm", checkpoint["algorithm"] if checkpoint else "impala")
    saved, inherited, chosen = {}, {}, set(asked)
    if checkpoint:
        # A user's algorithm may have moved to another module. Its weights must still fit.
        if len({x.rpartition(":")[2] for x in (checkpoint["algorithm"], algorithm)}) > 1:
            raise _other_agent("algorithm", checkpoint["algorithm"], algorithm)
        saved = saved_values(checkpoint, algorithm)
        chosen |= set(checkpoint.get("given", saved))
        control = set(find_algorithm(algorithm).control_defaults)
        always = {name for name, rules in all_settings(algorithm).items() if rules.needs is None}
        if (control & always) - set(checkpoint["config"]) and _is_control(checkpoint):
            chosen |= control & set(saved)  # it is older than those defaults, which go together
        inherited = _inherited(saved, chosen, (saved | asked)["deterministic"])
    known = settings_for_algorithm(algorithm)
    layers = [_for_algorithm(layer, algorithm, known) for layer in (inherited, *layers)]
    if merged(layers).get("env") is None:  # ALE's keywords also act on a game from a lower layer
        layers = [x if x.get("env") else spell_out_atari_keywords(x) for x in layers]
        chosen |= set(merged(layers[1:]))
    given = merged(layers)
    rank = {name: index for index, layer in enumerate(layers) for name in layer}
    given.setdefault("env", None if "game_name" in given else known["env"].default)

    find_device(given.get("actor_device", "cpu"), "--actor_device")
    facts = _Facts(given, algorithm=algorithm, atari=given["env"] is None, cores=usable_cores())
    facts["cuda"] = find_device(given.get("device", "auto"), "--device").type == "cuda"
    facts.spec = EnvSpec.from_dict(checkpoint["env_spec"]) if checkpoint else None
    if only_check:
        facts.update(continuous=False, images=False)
    for name in dict.fromkeys([*settings_of(EnvConfig), *known]):
        facts[name] = given[name] if name in given else _default(name, known[name], facts)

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
    _check_placement(settings)
    if saved:
        _check_same_agent(Settings.from_values(saved), settings, known)
    spec = None if checkpoint else facts.spec
    return dataclasses.replace(settings, given=frozenset(chosen & set(values)), spec=spec)


def _for_algorithm(layer: Layer, algorithm: str, known: dict[str, Setting]) -> Layer:
    layer = {name: value for name, value in layer.items() if name not in settings_of(Shorthands)}
    fixed = find_algorithm(algorithm).fixed
    for name, value in layer.items():
        if name not in known:
            raise InputError(f"--{name} does not apply to {algorithm}")
        if fixed.get(name, value) != value:
            always = "" if fixed[name] is None else f", where it is always {fixed[name]}".lower()
            raise InputError(f"--{name} does not apply to {algorithm}{always}")
    if any(known[name].needs == ("optimizer", "rmsprop") for name in layer):
        layer.setdefault("optimizer", "rmsprop")
    return layer


def _default(name: str, rules: Setting, facts: dict[str, Any]) -> Any:
    control = find_algorithm(facts["algorithm"]).for_control(name, rules)
    if control is not rules and not facts["atari"] and facts["control"]:
        rules = control
    if rules.derive is not None:
        return rules.derive(facts)
    return rules.atari if facts["atari"] and rules.atari is not None else rules.default


def _check_placement(settings: Settings) -> None:
    run = settings.run
    if run.redisserver and run.ray_address:
        raise InputError("--redisserver and --ray_address are alternatives; give one")
    if run.ray_address and run.actors == 0:
        raise InputError("--ray_address needs --actors 1 or more")
    if (run.redisserver or run.ray_address) and settings.takes_turns:
        raise InputError(f"--deterministic applies to {run.algorithm} only on one machine")


def _check_same_agent(old: Settings, new: Settings, known: dict[str, Setting]) -> None:
    differences = [("environment", old.env.name, new.env.name)] + [
        (name, _value(old, name), _value(new, name)) for name, rules in known.items() if rules.fixed
    ]
    for name, before, now in differences:
        if before != now:
            raise _other_agent(name, before, now)


def _other_agent(name: str, before: Any, now: Any) -> InputError:
    return InputError(
        f"the checkpoint to resume has {name} {before}, not {now}; "
        "to start a new run, give it a --run_dir or --save_path of its own"
    )


def _value(settings: Settings, name: str) -> Any:
    """A checkpoint that is older than a setting was made with that setting's default."""
    sections = (settings.run, settings.env, settings.network, settings.agent)
    return next(getattr(section, name) for section in sections if hasattr(section, name))
