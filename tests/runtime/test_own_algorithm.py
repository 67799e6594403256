"""An algorithm from outside the package gets all that a built-in one gets."""

import dataclasses
import json
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import impala
from examples.ppo import PPO, PPOConfig, PPOLearner
from helpers import ROOT, load, read_metrics, snapshot

NAME = "examples.ppo:PPO"
SHORT = {"env": "CartPole-v1", "actors": 0, "total_steps": 512, "epochs": 1}


@pytest.mark.slow
def test_ppo_learns_with_two_actors_resumes_and_is_evaluated_and_exported(cli):
    import onnxruntime

    flags = ["-a", NAME, "--env", "CartPole-v1", "--actors", 2, "--run_dir", "ppo", "--clip", 0.25]
    assert cli(*flags, "--target_score", 150, "--total_steps", 100_000)[0] == 0
    first = load("ppo/checkpoint.pt")
    assert first["run"]["score"][1] >= 150

    # The checkpoint tells which flags there are.
    more = ["--total_steps", first["step"] + 1024, "--actors", 0, "--epochs", 1]
    assert cli("--run_dir", "ppo", *more)[0] == 0
    second = load("ppo/checkpoint.pt")
    assert (second["config"]["clip"], second["config"]["epochs"]) == (0.25, 1)
    assert second["learner"]["updates"] == first["learner"]["updates"] + 2
    assert second["learner"]["moments"][0]["step"] == first["learner"]["moments"][0]["step"] + 8

    path = ["--load_path", "ppo/checkpoint.pt"]
    assert json.loads(cli("eval", *path, "--episodes", 3, "--greedy", "--json")[1])["mean"] > 100
    assert cli("export", *path)[0] == 0
    policy, observation = impala.load_policy(path[1]), np.full(4, 0.1, "float32")
    policy.act(observation)
    session = onnxruntime.InferenceSession("policy.onnx")
    (logits,) = session.run(["logits"], {"observation": observation[None]})
    np.testing.assert_allclose(logits[0], policy.logits, atol=1e-4)


def test_ppos_advantages_stop_at_the_ends_of_episodes():
    learner = types.SimpleNamespace(config=PPOConfig(gamma=0.5, gae_lambda=0.5))
    batch = {
        "reward": torch.ones(4),
        "first": torch.tensor([1, 0, 1, 1, 0]).bool(),
        "terminal": torch.tensor([0, 1, 0, 0]).bool(),
        "final_value": torch.tensor([0.0, 0, 8, 0]),
    }
    advantages = PPOLearner.advantages(learner, batch, torch.tensor([1.0, 2, 3, 4, 10]))
    assert advantages.tolist() == [1 + 0.25 * -1, -1, 2, 2]


def test_its_settings_have_flags_help_and_checks(cli, capsys):
    with pytest.raises(SystemExit):
        cli("-a", NAME, "--help")
    text = capsys.readouterr().out
    assert re.search(r"PPO:.*--gae_lambda FLOAT\s+The λ.*\[0.95\]", text, re.DOTALL)
    assert "rho_bar" not in text
    assert "--rho_bar does not apply" in cli("-a", NAME, "--rho_bar", 2)[2]
    Path("my.yaml").write_text(f"algorithm: {NAME}\n")
    assert "clip must be above 0" in cli("--config", "my.yaml", "--clip", 0)[2]


def test_an_object_from_python_is_found_again_by_its_name():
    impala.train(algorithm=PPO, **SHORT)
    assert load()["algorithm"] == NAME
    assert impala.train(actors=0, total_steps=1024, clip=0.1).metrics["updates"] == 2


def test_an_object_without_a_name_is_passed_again():
    mine = dataclasses.replace(PPO, defaults={"length": 8})
    impala.train(algorithm=mine, **SHORT)
    with pytest.raises(impala.InputError, match="algorithm="):
        impala.load_policy("checkpoint.pt")
    assert impala.load_policy("checkpoint.pt", algorithm=mine).settings.agent.length == 8
    assert impala.train(algorithm=mine, actors=0, total_steps=640).metrics["updates"] == 5


@dataclasses.dataclass(frozen=True)
class PlainFields:
    lr: float = 0.1


@dataclasses.dataclass(frozen=True)
class TakenName:
    seed: int = impala.setting(1, "")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"config": PlainFields}, "impala.setting"),
        ({"config": TakenName}, "cannot declare a setting seed"),
        ({"defaults": {"lrr": 1}}, "lrr"),
        ({"network": lambda *_: torch.nn.Linear(1, 1)}, "network .* not .* PolicyNetwork"),
        ({"network": lambda spec: None}, "network .* fails .*TypeError"),
        ({"chunk_layout": lambda *_: {"reward": (1, 2)}}, "ArraySpec"),
        ({"learner": impala.Learner}, "learner .* fails"),
        ({"learner_bytes": lambda *_: None}, "learner_bytes"),
        ({"actor": impala.Actor}, "actor .* fill"),
        ({"actor": lambda network: None}, "actor .* four arguments"),
    ],
)
def test_a_part_of_the_wrong_shape_is_refused(change, cause):
    with pytest.raises(impala.InputError, match=cause):
        impala.train(algorithm=dataclasses.replace(PPO, **change), env="CartPole-v1", actors=0)
    assert not snapshot()


def test_several_tasks_are_refused_unless_it_says_that_it_can(cli):
    status, _, message = cli("-a", NAME, "--env", "CartPole-v1,CartPole-v0")
    assert status == 2 and "several tasks" in message


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("os:abort", "not an impala.Algorithm"),
        ("examples.ppo:PPOConfig", "not an impala.Algorithm"),
        ("examples.ppo:DQN", "cannot find"),
        ("nowhere:PPO", "cannot import"),
        ("venv.__main__:main", "would run a program"),
    ],
)
def test_a_strangers_checkpoint_can_only_name_an_algorithm(cli, name, cause):
    impala.train(algorithm=PPO, **SHORT | {"total_steps": 1})
    saved = load()
    torch.save(saved | {"algorithm": name, "config": saved["config"] | {"algorithm": name}}, "x.pt")
    for command in (["eval", "--load_path", "x.pt"], ["--save_path", "x.pt"], ["-a", name]):
        status, _, message = cli(*command)
        assert status == 2 and cause in message, message
    assert "venv.__main__" not in sys.modules


@pytest.mark.slow
def test_it_trains_over_redis_with_a_host_that_allows_it(program, redis_server):
    host = program("actor", "-r", redis_server.address, "-a", NAME, actors=1)
    result = impala.train(algorithm=PPO, redisserver=redis_server.address, max_seconds=200, **SHORT)
    assert result.reason == "total_steps" and result.metrics["updates"] >= 1
    host.finish()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_it_trains_on_ray(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = impala.train(algorithm=PPO, ray_address="local", **SHORT | {"actors": 1})
    assert result.metrics["updates"] >= 1


@pytest.mark.slow
def test_the_optuna_example_prunes_and_gives_each_trial_its_own_run():
    from examples.optuna_study import main

    trials = main(trials=5, steps=2560).trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    for trial in trials:
        folder = f"study/trial-{trial.number}"
        assert load(f"{folder}/checkpoint.pt")["config"]["lr"] == trial.params["lr"]
        assert (read_metrics(folder)[-1]["step"] < 2560) == (trial.state.name == "PRUNED")
