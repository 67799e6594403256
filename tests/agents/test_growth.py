"""The batch that grows during a run, and the annealing that follows."""

import numpy as np
import pytest
import torch

import impala
from helpers import Parts, assert_same_tensors, exhaustive, load, settings_for
from impala.agents.impala import growth
from impala.agents.impala.learner import learner_bytes
from impala.core.arrays import ArraySpec
from impala.replay.unrolls import UnrollRing

SIZES = {"envs_per_actor": 3, "batch_size": 2, "batch_growth": 4}
SMALL = SIZES | {"env": "CartPole-v1"}
seen = []


def remember(terms):
    seen.append(terms.batch["log_prob"].T.tolist())
    return terms.total


@pytest.mark.parametrize(
    ("most", "step", "factor"),
    [(4, 0, 1), (4, 1_249_999, 1), (4, 1_250_000, 2), (4, 2_499_999, 2), (4, 2_500_000, 4),
     (4, 10**9, 4), (8, 4_999_999, 4), (8, 5_000_000, 8), (3, 10**9, 3), (1, 10**9, 1)],
)  # fmt: skip
def test_the_schedule(most, step, factor):
    assert growth.growth_at(step, settings_for(batch_growth=most).agent) == factor


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({}, 4),
        ({"batch_size": 8}, 1),
        ({"batch_size": 8, "batch_growth": 2}, 2),
        ({"loss": remember}, 1),
        ({"config": "paper"}, 1),
        ({"config": "original"}, 1),
        ({"config": "efficient"}, 1),
        ({"game_name": "pong,boxing"}, 1),
        ({"env": "CartPole-v1"}, 1),
    ],
)
def test_only_the_default_batch_of_one_atari_game_grows(settings, most):
    assert settings_for(**settings).agent.batch_growth == most


@pytest.mark.parametrize(
    ("batch", "batches", "length", "unrolls"),
    [(8, 16, 16, 512), (8, 128, 16, 4096), (16, 128, 16, 4096), (32, 256, 16, 8192),
     (8, 128, 100, 1024)],
)  # fmt: skip
def test_the_replay_grows_up_to_a_limit_and_never_shrinks(batch, batches, length, unrolls):
    settings = settings_for(batch_size=batch, replay_batches=batches, length=length)
    config = growth.grown(settings.agent, 4)
    assert config.batch_size * config.replay_batches == unrolls


def test_the_memory_estimate_is_that_of_the_largest_batch():
    parts, large = Parts(**SMALL), Parts(**SMALL | {"batch_size": 8, "batch_growth": 1})
    sizes = [learner_bytes(x.network, x.settings.agent, x.layout) for x in (parts, large)]
    assert sizes[0] == sizes[1]


def test_every_unroll_is_learned_from_fresh_and_in_order_while_the_batch_grows():
    parts, played, fresh, counts = Parts(**SMALL, loss=remember, max_grad_norm=0), [], [], {}
    for step in [0] * 8 + [1_250_000] * 24 + [2_500_000] * 240:
        chunk = parts.chunk()
        played += chunk.arrays["log_prob"].T.tolist()
        parts.learner.add(chunk)
        while parts.learner.ready():
            is_fresh = "policy_lag" in parts.learner.update(step)
            batch = seen.pop()
            assert is_fresh or all(unroll in fresh for unroll in batch)
            fresh += batch * is_fresh
            counts.setdefault(len(batch), [0, 0])[is_fresh] += 1
    assert fresh == played[: len(fresh)] and len(played) - len(fresh) < 8
    assert list(counts) == [2, 4, 8]
    ratios = [replayed / new for replayed, new in counts.values()]
    np.testing.assert_allclose(ratios, [1, 2**0.5, 2], rtol=0.1)


@pytest.mark.parametrize("taken", [0, 3, 4])
def test_a_ring_that_starts_anew_keeps_its_fresh_unrolls(taken):
    ring = UnrollRing({"x": ArraySpec((1, 2), torch.int64)}, 4, torch.device("cpu"))
    ring.add({"x": torch.tensor([[8, 9]])})
    ring.take_fresh(2)
    ring.add({"x": torch.arange(4)[None]})
    ring.take_fresh(taken)
    ring.start_anew(12)
    ring.add({"x": torch.arange(4, 12)[None]})
    assert ring.take_fresh(ring.fresh)["x"].tolist() == [list(range(taken, 12))]


@pytest.mark.slow
@pytest.mark.parametrize("actors", [0, exhaustive(1)])
def test_a_resume_is_exact_before_and_after_the_batch_has_grown(actors, monkeypatch):
    monkeypatch.setattr(growth, "LONG_RUN_STEPS", 240)
    settings = SIZES | {"game_name": "pong", "actors": actors, "deterministic": True}
    settings |= {"all_action_after": 300, "anneal_after": 430}
    impala.train(**settings, total_steps=1200, save_path="unbroken.pt")
    for steps, factor in ((192, 1), (240, 2), (384, 2), (624, 4), (1200, 4)):
        impala.train(**settings, total_steps=steps)
        assert load()["learner"]["growth"] == factor
        assert ("all_action" in load()["learner"]) == (steps > 300)
    assert_same_tensors(load()["network"], load("unbroken.pt")["network"])


@pytest.mark.parametrize(
    ("recorded", "flags", "batch"),
    [(True, {}, 32), (True, {"batch_growth": 2}, 16), (False, {}, 8),
     (False, {"batch_growth": 4}, 32)],
)  # fmt: skip
def test_the_batch_of_a_long_run_of_an_atari_game(recorded, flags, batch):
    """A checkpoint that has not `recorded` the late changes makes only those that a flag asks."""
    here = {"actors": 0, "envs_per_actor": 1, "length": 4, "learner_threads": 1, "device": "cpu"}
    impala.train(game_name="pong", **here, total_steps=32)
    saved = load() | {"step": 10**7}
    if not recorded:
        del saved["learner"]["growth"]
        for name in ("batch_growth", "all_action_after", "all_action_cost", "anneal_after"):
            del saved["config"][name]
    torch.save(saved, "checkpoint.pt")
    impala.train(**here, **flags, total_steps=10**7 + 160)
    assert 8 * load()["learner"]["growth"] == batch
    assert ("all_action" in load()["learner"]) == recorded
    assert load()["config"]["anneal_after"] == 5_000_000 * recorded


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({}, 5_000_000),
        ({"batch_size": 8}, 5_000_000),
        ({"lr": 1e-3}, 0),
        ({"lr_schedule": "constant"}, 0),
        ({"lr_decay_steps": 10}, 0),
        ({"lr_floor": 0.25}, 0),
        ({"entropy_cost": 0.01}, 0),
        ({"lr": 1e-3, "anneal_after": 7}, 7),
        ({"loss": remember}, 0),
        ({"config": "paper"}, 0),
        ({"config": "efficient"}, 0),
        ({"game_name": "pong,boxing"}, 0),
        ({"env": "CartPole-v1"}, 0),
    ],
)
def test_only_the_default_rate_and_entropy_cost_of_one_atari_game_are_annealed(settings, step):
    assert settings_for(**settings).agent.anneal_after == step


@pytest.mark.parametrize(("steps", "share"), [((0, 99), 1), ((100, 1_250_000, 2_500_000), 1 / 4)])
def test_annealing_is_a_quarter_of_the_rate_and_entropy_cost_from_its_step_on(steps, share):
    late = Parts(**SMALL, lr=0.004, entropy_cost=0.4, anneal_after=100)
    plain = Parts(**SMALL, lr=0.004 * share, entropy_cost=0.4 * share)
    for step in np.repeat(steps, 4).tolist():
        chunk = late.chunk()
        for parts in (late, plain):
            parts.learner.add(chunk)
            while parts.learner.ready():
                parts.learner.update(step)
    assert late.learner.updates > 8
    assert_same_tensors(late.network.state_dict(), plain.network.state_dict())
