"""The temperature, which makes the policy that plays sharper than the one that learns."""

import numpy as np
import pytest
import torch

import impala
from helpers import Parts, assert_same_tensors, load, settings_for

SMALL = {"env": "CartPole-v1", "actors": 0, "device": "cpu"}
HEAD = ("policy.weight", "policy.bias")


@pytest.mark.parametrize("average_updates", [1, 4])
@pytest.mark.parametrize(("step", "gain"), [(0, 1), (100_000, 2.5), (200_000, 4), (900_000, 4)])
def test_only_the_acting_policy_head_is_scaled(step, gain, average_updates):
    settings = SMALL | {"average_updates": average_updates}
    parts, plain = Parts(**settings, temperature=0.25), Parts(**settings)
    for _ in range(12):
        while not parts.learner.ready():
            chunk = parts.chunk()
            parts.learner.add(chunk), plain.learner.add(chunk)
        parts.learner.update(step), plain.learner.update(step)
    assert_same_tensors(parts.network.state_dict(), plain.network.state_dict())
    unscaled = (plain.learner.acting_network or plain.network).state_dict()
    for name, x in parts.learner.acting_network.state_dict().items():
        torch.testing.assert_close(x, unscaled[name] * (gain if name in HEAD else 1), msg=name)


def test_a_loaded_policy_is_sharp_and_a_resume_does_not_sharpen_it_twice(monkeypatch):
    monkeypatch.setattr("impala.agents.impala.acting._COOLING_STEPS", 1)
    impala.train(**SMALL, temperature=0.5, total_steps=512)
    for steps in (1024, 1536):
        impala.train(total_steps=steps)
        policy, observation = impala.load_policy("checkpoint.pt"), np.float32([0.1, 0, -0.1, 0])
        policy.act(observation)
        played = policy.logits
        policy.network.load_state_dict(load()["learner"]["trained_network"])
        policy.act(observation)
        np.testing.assert_allclose(played, 2 * policy.logits, rtol=1e-4, atol=1e-6)


def test_a_run_from_before_the_temperature_resumes_without_it():
    impala.train(game_name="pong", actors=0, device="cpu", total_steps=128)
    old = load()
    assert old["config"].pop("temperature") == 0.5
    torch.save(old, "checkpoint.pt")
    impala.train(total_steps=256)
    assert load()["config"]["temperature"] == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"config": "paper"},
        {"config": "original"},
        {"config": "efficient"},
        {"env": "CartPole-v1"},
        {"game_name": "pong,boxing"},
        {"atari_continuous": True},
        {"clip_from": "actor"},
        {"average_updates": 1},
        {"loss": "helpers:load"},
    ],
    ids=str,
)
def test_the_default_is_1_wherever_it_was_not_measured(settings):
    assert settings_for(**settings).agent.temperature == 1


def test_continuous_actions_are_refused():
    with pytest.raises(impala.InputError, match="--temperature applies only to discrete actions"):
        impala.train(env="Pendulum-v1", actors=0, temperature=0.5, total_steps=64)
