"""The advantage head and its policy gradient."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import impala
from helpers import Parts, assert_same_tensors, load, settings_for
from impala.agents.impala.all_actions import AllActions
from impala.agents.impala.loss import impala_loss
from toy_envs import Referee, Target

SMALL = {"actors": 0, "device": "cpu", "all_action_cost": 1}


def terms_and_module(**settings):
    parts = Parts(**settings)
    terms = impala_loss(parts.network, parts.chunk().arrays, parts.settings.agent)
    terms.features = terms.features.detach()
    terms.logits = terms.logits.detach().requires_grad_()
    return terms, AllActions(parts.network)


def test_the_head_learns_what_each_choice_adds():
    terms, module = terms_and_module(env=lambda: Target(spaces.MultiDiscrete([3, 2]), [0, 0]))
    terms.features, terms.logits = terms.features * 0, terms.logits * 0
    first, second = terms.batch["action"].unbind(-1)
    terms.advantages = torch.tensor([-1.0, 3, -2])[first] + torch.tensor([0.5, -0.5])[second]
    for _ in range(100):
        (gradient,) = torch.autograd.grad(module(terms), module.head.bias)
        module.head.bias.data -= gradient / first.numel()
    assert module.head.bias.tolist() == pytest.approx([-1, 3, -2, 0.5, -0.5], abs=1e-3)


def test_the_policys_gradient_is_the_sum_over_all_legal_actions():
    terms, module = terms_and_module(env=Referee, action_mask=True)
    values = np.array([1.0, 5, -2, 0])
    module.head.weight.data.zero_()
    module.head.bias.data.copy_(torch.tensor(values))
    (gradient,) = torch.autograd.grad(module(terms), terms.logits)

    masks = terms.batch["action_mask"][:-1].flatten(0, 1).numpy()
    policies = terms.logits.detach().softmax(-1).flatten(0, 1).numpy()
    expected = [-policy * (values - policy @ values) for policy in policies]
    np.testing.assert_allclose(gradient.flatten(0, 1), expected, atol=1e-5)
    assert ((gradient.flatten(0, 1) != 0).numpy() == masks).all()


@pytest.mark.parametrize(
    ("settings", "cost", "after"),
    [
        ({}, 0.5, 1_250_000),
        ({"all_action_cost": 0.2}, 0.2, 0),
        ({"all_action_after": 100}, 0.5, 100),
        ({"config": "efficient"}, 1, 0),
        ({"config": "paper"}, 0, 0),
        ({"config": "original"}, 0, 0),
        ({"game_name": "pong,boxing"}, 0, 0),
        ({"env": "CartPole-v1"}, 0, 0),
    ],
)
def test_by_default_only_a_long_run_of_one_atari_game_has_it(settings, cost, after):
    config = settings_for(**settings).agent
    assert (config.all_action_cost, config.all_action_after) == (cost, after)


def test_it_changes_nothing_before_its_step():
    late, plain = Parts(env="CartPole-v1", all_action_after=3), Parts(env="CartPole-v1")
    for step in range(4):
        assert_same_tensors(late.network.state_dict(), plain.network.state_dict())
        while not late.learner.ready():
            chunk = late.chunk()
            late.learner.add(chunk), plain.learner.add(chunk)
        assert ("all_action_loss" in late.learner.update(step)) == (step == 3)
        plain.learner.update(step)
    assert not late.network.policy.weight.equal(plain.network.policy.weight)


def test_continuous_actions_get_no_head():
    metrics = impala.train(env="Pendulum-v1", max_gradient_updates=2, **SMALL).metrics
    assert "all_action_loss" not in metrics and metrics["updates"] == 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_choices_beside_real_numbers_are_learned():
    result = impala.train(env="toy_envs:Shop-v0", target_score=8.5, total_steps=60_000, **SMALL)
    assert result.reason == "target_score"


@pytest.mark.slow
def test_a_run_without_the_head_resumes_with_one():
    impala.train(env="CartPole-v1", actors=0, device="cpu", total_steps=512)
    assert "all_action" not in load()["learner"]
    impala.train(total_steps=1024, **SMALL)
    assert load()["learner"]["all_action"]["weights"]["head.bias"].any()
