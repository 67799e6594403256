"""The warm-up after a resume."""

import pytest

import impala
from helpers import Parts, read_metrics, settings_for
from impala.networks.normalizers import SubtractMean

SIZES = {"envs_per_actor": 2, "batch_size": 2, "replay_ratio": 0, "lr_schedule": "constant"}


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"actors": 15}, 120_000),
        ({"actors": 0, "envs_per_actor": 3}, 3000),
        ({"deterministic": True}, 0),
        ({"config": "paper"}, 0),
        ({"env": "CartPole-v1"}, 0),
    ],
)
def test_the_default(settings, steps):
    assert settings_for(**settings).agent.resume_warmup == steps


@pytest.mark.parametrize(("resumed", "shares"), [(False, [1] * 5), (True, [0.25, 0.5, 0.75, 1, 1])])
def test_the_rate_rises_only_after_a_resume(resumed, shares):
    parts, rates = Parts(env="CartPole-v1", **SIZES, lr=0.001, resume_warmup=128), []
    if resumed:
        parts.learner.load_state_dict(parts.learner.state_dict())
    for _ in shares:
        parts.learner.add(parts.chunk())
        rates.append(parts.learner.update(0)["lr"] / 0.001)
    assert rates == pytest.approx(shares)


def test_the_features_mean_is_held_until_the_warm_up_ends():
    parts, moved = Parts(game_name="pong", **SIZES, resume_warmup=96), []
    parts.learner.load_state_dict(parts.learner.state_dict())
    [layer] = [x for x in parts.network.modules() if isinstance(x, SubtractMean)]
    for _ in range(4):
        parts.learner.add(parts.chunk())
        parts.learner.update(0)
        moved.append(bool(layer.mean.any()))
    assert moved == [False, False, True, True]


def test_a_resumed_atari_run_warms_up_without_a_flag():
    impala.train(game_name="pong", actors=0, **SIZES, lr=0.001, total_steps=32, logdir="logs")
    impala.train(actors=0, total_steps=64)
    assert read_metrics(key="lr")[-1]["lr"] == pytest.approx(0.001 * 32 / 2000)
