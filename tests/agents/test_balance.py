"""The weights that give every task an equal say in the policy's gradient."""

from functools import partial

import pytest
import torch

import impala
from helpers import Parts, load
from impala.agents.impala.balance import TaskBalance
from impala.agents.impala.config import ImpalaConfig
from impala.agents.impala.loss import impala_loss
from toy_envs import Counter

TASKS = [partial(Counter, reward=1.0), partial(Counter, length=3, reward=-5.0)]


def balanced(sizes, task):
    torch.manual_seed(0)
    balance, sizes = TaskBalance(len(sizes)), torch.tensor(sizes)
    for _ in range(20):
        balance.update(torch.randn(500, len(task)) * sizes[task], task)
    return balance


@pytest.mark.parametrize(
    ("sizes", "weights"),
    [([1.0, 2.0, 3.0], [2, 1, 2 / 3]), ([0.0, 3.0, 3.0], [3, 2 / 3, 2 / 3])],
)
def test_advantages_get_the_mean_size_within_a_limit_whatever_the_shares(sizes, weights):
    balance = balanced(sizes, torch.tensor([2, 0, 1, 2]))
    assert balance(torch.arange(3)).tolist() == pytest.approx(weights, rel=0.03)


def test_only_the_policys_gradient_is_weighted():
    parts = Parts(env=TASKS, envs_per_actor=2, length=4)
    batch, config = parts.chunk().arrays, ImpalaConfig(batch_size=2)
    plain = impala_loss(parts.network, batch, config)
    terms = impala_loss(parts.network, batch, config, balance=balanced([1.0, 3.0], torch.arange(2)))
    weights = torch.tensor([2, 2 / 3])[batch["task"]]
    torch.testing.assert_close(
        terms.policy_weights / weights, plain.policy_weights, rtol=0.03, atol=0
    )
    assert torch.equal(terms.value_errors, plain.value_errors)


def test_the_sizes_go_on_after_a_resume():
    for steps, updates in ((128, 2), (256, 4)):
        impala.train(
            env=TASKS, balance_tasks=True, actors=0, batch_size=8, device="cpu", total_steps=steps
        )
        unrolls = load()["learner"]["balance"]["unrolls"]
        assert unrolls.sum() == pytest.approx(8 * (1 - 0.995**updates), rel=1e-4)
