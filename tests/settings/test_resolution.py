"""Several configs, list flags, and defaults that follow the spaces, the machine or the release."""

import dataclasses
import re
import resource
from pathlib import Path

import psutil
import pytest

import impala
from examples.ppo import PPO, PPOConfig
from helpers import load, settings_for
from impala.core.machine import usable_memory
from impala.runtime.arguments import training_flags
from impala.settings import yaml_file


def test_a_later_config_wins_and_a_flag_beats_both():
    Path("a.yaml").write_text("lr: 0.1\ngamma: 0.1\nlength: 1\ndecay: 0.5\n")
    Path("b.yaml").write_text("lr: 0.2\ngamma: 0.2\noptimizer: adam\n")
    for words in ("--config a.yaml b.yaml", "--config a.yaml --config=b.yaml"):
        agent = settings_for(**training_flags([*words.split(), "--lr", "0.3"], "")).agent
        assert (agent.lr, agent.gamma, agent.length, agent.optimizer) == (0.3, 0.2, 1, "adam")
    assert settings_for([Path("b.yaml"), "a.yaml"]).agent.optimizer == "rmsprop"


@pytest.mark.parametrize("words", ["8 4", "8,4", "8, 4"])
def test_a_list_is_separated_by_spaces_or_commas(words):
    flags = training_flags(["--mlp_units", *words.split(), "-e", "CartPole-v1"], "")
    assert settings_for(**flags).network.mlp_units == (8, 4)


def test_none_is_pythons_unless_it_is_quoted_and_config_yaml_keeps_them_apart():
    text = """{wind: None, name: 'None', rate: '1e-3', pair: '(1, 2)', list: [None]}"""
    meant = {"wind": None, "name": "None", "rate": "1e-3", "pair": "(1, 2)", "list": [None]}
    settings = settings_for(algorithm="dqn", env="CartPole-v1", env_kwargs=text)
    assert settings.env.env_kwargs == meant
    Path("config.yaml").write_text(yaml_file.dump(settings.plain_values()))
    assert settings_for("config.yaml").env.env_kwargs == meant
    with pytest.raises(impala.InputError, match=r"write a list as \[1, 2\]"):
        settings_for(env="CartPole-v1", env_kwargs="{size: (3, 4)}")


def test_a_run_says_that_a_flag_has_chosen_its_optimiser(cli):
    message = cli("-e", "CartPole-v1", "--actors", 0, "--total_steps", 1, "--decay", 0.9)[2]
    assert "optimiser is rmsprop, because --decay" in message


def test_version(cli):
    status, output, _ = cli("--version")
    assert status == 0 and re.fullmatch(r"impala \d+\.\d+\.\d+\n", output)


@dataclasses.dataclass(frozen=True)
class Derived(PPOConfig):
    size: int = impala.setting(None, "", derive=lambda run: run["cores"], follows_machine=True)
    real: bool = impala.setting(None, "", derive=lambda run: run["continuous"])


@dataclasses.dataclass(frozen=True)
class Later(Derived):
    new: int = impala.setting(2, "", released=1)


def train(config=Derived, steps=1, **keywords):
    algorithm = dataclasses.replace(PPO, config=config)
    sizes = {"actors": 0, "envs_per_actor": 1, "length": 1, "total_steps": steps}
    return load(impala.train(algorithm=algorithm, **sizes, **keywords).save_path)["config"]


def test_a_default_can_follow_the_spaces():
    assert train(env="Pendulum-v1", run_dir="a")["real"]
    assert not train(env="CartPole-v1", run_dir="b")["real"]


@pytest.mark.parametrize(
    ("given", "size"), [({}, 16), ({"size": 2}, 2), ({"deterministic": True}, 2)]
)
def test_a_size_that_was_not_given_follows_the_machine(given, size, monkeypatch, capsys):
    for steps, cores in enumerate((2, 2, 16), 1):
        monkeypatch.setattr("impala.experiment.resolve.usable_cores", lambda cores=cores: cores)
        config = train(env="CartPole-v1", steps=steps, **(given if steps == 1 else {}))
    assert config["size"] == size
    assert ("this machine: size 2 → 16" in capsys.readouterr().err) == (size == 16)


def test_a_checkpoint_that_is_older_than_a_setting_keeps_the_old_behaviour():
    train(env="CartPole-v1")
    assert train(Later, steps=2)["new"] == 1
    assert train(Later, env="CartPole-v1", run_dir="new")["new"] == 2


def test_a_replay_that_does_not_fit_under_ulimit_is_refused(cli):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, before[1]))
    try:
        status, _, message = cli("-a", "dqn", "-e", "CartPole-v1", "-s", "1e7", "--device", "cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert status == 2 and "under ulimit -v" in message and "--replaysize" in message


@pytest.mark.parametrize(
    "files",
    [
        {"job/memory.max": 1000, "job/memory.current": 900, "job/step/memory.max": "max",
         "job/memory.stat": "anon 600\ninactive_file 200\nactive_file 100\n"},
        {"memory/old/memory.limit_in_bytes": 1000, "memory/old/memory.usage_in_bytes": 900,
         "memory/old/memory.stat": "inactive_file 5\ntotal_inactive_file 300\n"},
    ],
)  # fmt: skip
def test_free_memory_is_the_cgroups_limit_less_what_it_cannot_drop(files, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "0::/job/step\n4:memory:/old\n"}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(str(text))
    assert usable_memory(tmp_path) == 400
