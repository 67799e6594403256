"""The running average of the weights, with which IMPALA plays."""

import numpy as np
import pytest
import torch

import impala
from helpers import Parts, assert_same_tensors, load, settings_for

SMALL = {"env": "CartPole-v1", "actors": 0, "device": "cpu", "average_updates": 4}


def as_arrays(network):
    return {name: x.numpy().astype(np.float64) for name, x in network.state_dict().items()}


def test_the_average_is_that_of_the_formula_and_leaves_training_alone():
    parts, plain = Parts(**SMALL), Parts(**SMALL | {"average_updates": 1})
    expected = as_arrays(parts.network)
    for earlier in range(40):
        while not parts.learner.ready():
            chunk = parts.chunk()
            parts.learner.add(chunk), plain.learner.add(chunk)
        parts.learner.update(0), plain.learner.update(0)
        for name, x in as_arrays(parts.network).items():
            share = 1 if name.endswith("updates") else max(1 / 4, 10 / (10 + earlier))
            expected[name] = (1 - share) * expected[name] + share * x
    for name, x in as_arrays(parts.learner.acting_network).items():
        np.testing.assert_allclose(x, expected[name], rtol=1e-4, atol=1e-6, err_msg=name)
    assert_same_tensors(parts.network.state_dict(), plain.network.state_dict())
    assert plain.learner.acting_network is None


@pytest.mark.slow
def test_the_checkpoint_holds_the_weights_that_the_actors_play_with():
    impala.train(**SMALL | {"actors": 1}, deterministic=True, total_steps=512)
    impala.train(lr=0, total_steps=1024)  # so that the actors catch up
    saved = load()
    assert_same_tensors(saved["actors"]["seats"][0]["weights"], saved["network"])
    trained = saved["learner"]["trained_network"]
    assert not torch.equal(trained["value.linear.weight"], saved["network"]["value.linear.weight"])


@pytest.mark.parametrize(("before", "after"), [(4, 4), (1, 4), (4, 1)])
def test_a_resume_at_lr_0_moves_neither_set_of_weights(before, after):
    impala.train(**SMALL | {"average_updates": before}, total_steps=512)
    old = load()
    impala.train(actors=0, average_updates=after, lr=0, total_steps=1024)
    new = load()
    assert_same_tensors(new["network"], old["network"])
    if after > 1:
        trained = old["learner"].get("trained_network", old["network"])
        assert_same_tensors(new["learner"]["trained_network"], trained)


@pytest.mark.parametrize(
    ("settings", "updates"),
    [({}, 64), ({"config": "paper"}, 1), ({"config": "original"}, 1), ({"env": "CartPole-v1"}, 1)],
)
def test_only_the_atari_defaults_average(settings, updates):
    assert settings_for(**settings).agent.average_updates == updates
