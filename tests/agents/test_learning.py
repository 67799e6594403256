"""Training to a score through real actor processes. Deterministic, so that none is flaky."""

import numpy as np
import pytest
from gymnasium import spaces

import impala
from helpers import exhaustive, read_metrics, read_tensorboard
from toy_envs import Target


def train(**settings):
    return impala.train(actors=2, deterministic=True, logdir="logs", **settings)


@pytest.mark.slow
def test_cartpole_from_the_command_line(program):
    run = program(
        env="CartPole-v1", deterministic=True, target_score=475, total_steps=400_000
    ).finish()
    last = read_metrics()[-1]
    assert last["score"] >= 475
    assert last["score"] == np.mean(
        [r["episode_return"] for r in read_metrics(key="episode_return")[-20:]]
    )
    assert last.keys() >= {
        "step", "frames", "seconds", "fps", "updates", "policy_loss", "baseline_loss", "entropy",
        "policy_lag", "actor_restarts", "actor_wait", "learner_wait",
    }  # fmt: skip
    groups = {tag.split("/")[0] for tag in read_tensorboard().Tags()["scalars"]}
    assert groups == {"episode", "loss", "policy", "speed"}
    assert "--logdir logs" in run.stderr and "frames/s" in run.stderr and "\r" not in run.stderr


@pytest.mark.slow
def test_a_pixel_task():
    assert train(env="toy_envs:Catch-v0", total_steps=20_000).score >= 0.8


@pytest.mark.slow
def test_a_memory_task_needs_the_lstm():
    train(env="toy_envs:Recall-v0", total_steps=40_000, lstm=True, lstm_units=64)
    impala.train(
        env="toy_envs:Recall-v0", total_steps=15_000, actors=0, save_path="b.pt", logdir="b"
    )
    with_lstm, without = (
        np.mean([row["episode_return"] for row in read_metrics(logdir, "episode_return")[-500:]])
        for logdir in ("logs", "b")
    )
    assert with_lstm > 0.9 and without < 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "best"),
    [
        (spaces.Box(np.float32([10, -4]), np.float32([20, 0])), [17, -3]),
        exhaustive(spaces.MultiDiscrete([3, 4], start=[-1, 5]), [1, 6]),
        exhaustive(spaces.MultiBinary(3), [1, 0, 1]),
    ],
)
def test_other_action_spaces_find_the_best_action(space, best):
    impala.train(env=lambda: Target(space, best), actors=0, total_steps=25_000)
    action = impala.load_policy("checkpoint.pt", greedy=True).act(0)
    np.testing.assert_allclose(action, best, atol=0.6)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_acrobot_whose_goal_random_play_seldom_finds():
    result = impala.train(
        env="Acrobot-v1", actors=0, envs_per_actor=16, total_steps=60_000, target_score=-200
    )
    assert result.score >= -200
