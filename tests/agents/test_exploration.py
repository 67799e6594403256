"""Leaning towards random actions where the policy finds no reward."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import impala
from helpers import Parts, load, settings_for
from impala.agents.impala.loss import impala_loss
from impala.core.errors import InputError
from toy_envs import Counter

SILENT, PAYING = partial(Counter, reward=0.0), partial(Counter, reward=-1.0)


class Road(gym.Env):
    """Pays 1 for 40 steps forwards within 50. Uniform actions do that once in 10^14 episodes."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place, self.time = max(0, self.place + int(action) - 1), self.time + 1
        across = self.place == 40
        return np.array([self.place / 40], np.float32), float(across), across, self.time == 50, {}


def log_rhos(parts, chunks):
    """For each chunk, its arrays and log π - log μ. The weights never change."""
    for _ in range(chunks):
        arrays = parts.chunk().arrays
        yield arrays, impala_loss(parts.network, arrays, parts.settings.agent).log_rhos


@pytest.mark.slow
def test_it_learns_a_road_that_independent_actions_never_cross():
    flags = {"env": Road, "actors": 0, "deterministic": True, "seed": 1, "target_score": 0.9}
    assert impala.train(**flags, total_steps=5000, run_dir="plain").score == 0
    assert impala.train(**flags, total_steps=60_000, explore_after=100).score >= 0.9


def test_only_an_environment_without_rewards_leans_also_where_tasks_take_turns():
    parts = Parts(env=[PAYING, SILENT, PAYING], envs_per_actor=2, length=32, explore_after=96)
    leaned = {0: [], 1: [], 2: []}
    for arrays, logs in log_rhos(parts, 60):
        for task, column in zip(arrays["task"][0].tolist(), logs.T, strict=True):
            leaned[task].append(bool(column.abs().max() > 1e-4))
    assert not any(leaned[0] + leaned[2] + leaned[1][:3])
    assert 0.1 < np.mean(leaned[1]) < 0.9


def test_the_recorded_probabilities_are_those_that_the_actions_were_drawn_with():
    parts = Parts(env=SILENT, envs_per_actor=16, length=32, explore_after=1)
    recorded = torch.cat([arrays["log_prob"].exp() for arrays, _ in log_rhos(parts, 20)])
    # Of two actions with the probabilities p and 1 - p, the likelier one is drawn that often.
    likelier = recorded.maximum(1 - recorded)
    leaning = likelier > 0.6
    assert leaning.float().mean() > 0.2
    drawn = (recorded > 0.5)[leaning].float().mean().item()
    assert drawn == pytest.approx(likelier[leaning].mean().item(), abs=0.02)


@pytest.mark.slow
def test_a_resume_in_the_middle_of_a_lean_is_exact():
    flags = {
        "game_name": "freeway", "actors": 0, "envs_per_actor": 4, "batch_size": 4, "seed": 1,
        "explore_after": 1, "deterministic": True, "replay_ratio": 0, "device": "cpu",
    }  # fmt: skip
    impala.train(**flags, total_steps=1024, run_dir="whole")
    for steps in (768, 1024):
        impala.train(**flags, total_steps=steps, run_dir="parts")
    whole, parts = (load(f"{name}/checkpoint.pt")["network"] for name in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)


def test_it_is_on_for_ataris_joystick_and_refused_for_continuous_actions():
    assert settings_for(game_name="pong").agent.explore_after == 2000
    assert settings_for(game_name="pong", config="paper").agent.explore_after == 0
    assert settings_for(env="ALE/Pong-v5", env_kwargs={"continuous": True}).agent.explore_after == 0
    with pytest.raises(InputError, match="explore_after applies only to discrete actions"):
        Parts(env="Pendulum-v1", explore_after=100)
