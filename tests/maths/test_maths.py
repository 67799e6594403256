import json
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

import impala
from helpers import DATA
from impala.analysis.scores import confidence_interval
from impala.envs.spaces import describe
from impala.networks.distributions import distribution_for
from impala.networks.normalizers import Normalizer, PixelNormalizer, ValueHead
from impala.optim.optimizers import Adam, RMSProp, lr_factor, orthogonalise

ARRAYS = ("log_rhos", "discounts", "rewards", "values", "bootstrap_value")
LIMITS = ("lambda_", "rho_bar", "c_bar", "pg_rho_bar")


@pytest.mark.parametrize("case", json.loads((DATA / "vtrace.json").read_text()))
def test_vtrace_matches_rlax(case):
    inputs = [torch.tensor(case[name], dtype=torch.float64) for name in ARRAYS]
    vs, advantages = impala.vtrace(*inputs, **{name: case[name] for name in LIMITS})
    np.testing.assert_allclose(vs, case["vs"], atol=1e-10)
    np.testing.assert_allclose(advantages, case["pg_advantages"], atol=1e-10)


def naive_vtrace(log_rhos, discounts, rewards, values, bootstrap, lambda_, rho_bar, c_bar, pg_bar):
    """Equation 1 of the paper, term by term."""
    rhos, v = np.exp(log_rhos), np.vstack([values, bootstrap])
    vs = v.copy()
    for s in range(len(values)):
        for t in range(s, len(values)):
            trace = np.prod(discounts[s:t] * lambda_ * np.minimum(c_bar, rhos[s:t]), axis=0)
            error = rewards[t] + discounts[t] * v[t + 1] - v[t]
            vs[s] += trace * np.minimum(rho_bar, rhos[t]) * error
    ahead = lambda_ * vs[1:] + (1 - lambda_) * v[1:]
    return vs[:-1], np.minimum(pg_bar, rhos) * (rewards + discounts * ahead - values)


@given(
    st.integers(0, 10**6), st.integers(1, 12), st.integers(1, 4),
    st.tuples(st.floats(0, 1), *[st.floats(0.1, 5)] * 3),
)  # fmt: skip
def test_vtrace_matches_the_naive_sum(seed, length, batch, limits):
    random = np.random.default_rng(seed)
    log_rhos, rewards, values = random.normal(size=(3, length, batch))
    discounts = 0.97 * (random.random((length, batch)) > 0.2)
    inputs = (log_rhos, discounts, rewards, values, random.normal(size=batch))
    result = impala.vtrace(*map(torch.tensor, inputs), *limits)
    np.testing.assert_allclose(torch.stack(result), naive_vtrace(*inputs, *limits), atol=1e-8)


def test_vtrace_has_no_gradients_and_does_not_broadcast():
    x = torch.ones(3, 2, requires_grad=True)
    assert not any(result.requires_grad for result in impala.vtrace(x, x, x, x, x[0]))
    with pytest.raises(ValueError, match="shape"):
        impala.vtrace(x, x[:, :1], x, x, x[0])
    with pytest.raises(ValueError, match="shape"):
        impala.vtrace(x, x, x, x, x[:1])


def test_rmsprop_follows_tensorflows_formula():
    weight = torch.tensor([1.0], requires_grad=True)
    optimizer = RMSProp([weight], decay=0.9, momentum=0.5, epsilon=0.01)
    expected, square, velocity = 1.0, 1.0, 0.0
    for gradient in (2.0, -3.0, 0.5):
        weight.grad = torch.tensor([gradient])
        optimizer.step(lr=0.1)
        square = 0.9 * square + 0.1 * gradient**2
        velocity = 0.5 * velocity + 0.1 * gradient / math.sqrt(square + 0.01)
        expected -= velocity
    assert weight.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(16, 256), (64, 500), (50, 3)])
def test_orthogonalise_keeps_directions_and_evens_out_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-3
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalise(matrix) @ right.T
    assert core.diagonal().min() > 0.6 and core.diagonal().max() < 1.25
    assert (core - core.diagonal().diag()).abs().max() < 1e-2
    assert not orthogonalise(torch.zeros(shape)).any()


def test_adam_matches_pytorchs():
    ours, theirs = (torch.ones(3, requires_grad=True) for _ in range(2))
    adam, pytorchs = Adam([ours]), torch.optim.Adam([theirs], lr=0.1, eps=1e-4)
    for gradient in torch.randn(5, 3, generator=torch.Generator().manual_seed(0)):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        adam.step(lr=0.1)
        pytorchs.step()
    torch.testing.assert_close(ours, theirs)


def test_schedules():
    assert [lr_factor("linear", step, 100, 1) for step in (0, 25, 130)] == [1, 0.75, 0]
    assert lr_factor("inverse_sqrt", 30, 100, 10) == 0.5
    assert lr_factor("constant", 30, 100, 10) == 1
    steps = (30, 150, 310, 630, 10**9)
    assert [1 / lr_factor("inverse_sqrt", step, 1, 10) for step in steps] == [2, 4, 4, 4, 4]
    assert [1 / lr_factor("inverse_sqrt", x, 1, 10, 1 / 16) for x in steps] == [2, 4, 8, 16, 16]


def test_distributions_match_pytorchs():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5, generator=generator).expand(20_000, 5)
    ours = distribution_for(describe(spaces.Discrete(2), spaces.MultiDiscrete([2, 3]), ()).actions)
    theirs = [distributions.Categorical(logits=part) for part in logits.split([2, 3], -1)]
    samples = ours.sample(logits, generator)
    expected = sum(one.log_prob(samples[:, i]) for i, one in enumerate(theirs))
    torch.testing.assert_close(ours.log_prob(logits, samples), expected)
    torch.testing.assert_close(ours.entropy(logits), sum(one.entropy() for one in theirs))
    torch.testing.assert_close(
        samples[:, 1].bincount() / 2e4, theirs[1].probs[0], atol=0.01, rtol=0
    )

    logits = logits[:, :4]
    ours = distribution_for(describe(spaces.Discrete(2), spaces.Box(-1, 1, (2,)), ()).actions)
    normal = distributions.Normal(logits[:, :2], logits[:, 2:].exp())
    samples = ours.sample(logits, generator)
    torch.testing.assert_close(ours.log_prob(logits, samples), normal.log_prob(samples).sum(-1))
    torch.testing.assert_close(ours.entropy(logits), normal.entropy().sum(-1))
    torch.testing.assert_close(samples.std(0), normal.stddev[0], atol=0, rtol=0.02)


def test_normalizer_has_the_statistics_of_all_its_data():
    data = torch.randn(20, 8, 3, generator=torch.Generator().manual_seed(0)).cumsum(0) + 1000
    normalizer = Normalizer((3,))
    for batch in data:
        normalizer.update(batch[None])
    result = normalizer(data.flatten(0, 1))
    np.testing.assert_allclose(result.mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(result.std(0, correction=0), 1, atol=1e-3)


def test_a_rare_pixel_is_amplified_only_if_it_is_brief():
    t = torch.arange(17 * 8 * 500).view(500, 8, 17).transpose(1, 2)
    ball, digit, unseen = t % 101 == 0, t > t.max() * 0.99, t < 0
    normalizer = PixelNormalizer((3,), scale=255)
    for batch in torch.stack([ball, digit, unseen], -1).to(torch.uint8) * 128:
        normalizer.update(batch)
    assert normalizer(torch.full((1, 3), 128))[0].tolist() == pytest.approx([10, 2, 2], rel=0.1)


def test_rescaling_the_value_head_changes_no_value():
    head, features = ValueHead(4), torch.randn(6, 4)
    before = head(features)
    head.update(torch.tensor([100.0, 300.0]))
    assert (head.mean, head.spread) == (200, 100)
    torch.testing.assert_close(head(features), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (5, 2.776), (10, 2.262), (101, 1.984)])
def test_confidence_interval_matches_the_t_table(count, t):
    returns = list(range(count))
    _, high = confidence_interval(returns)
    standard_error = np.std(returns, ddof=1) / math.sqrt(count)
    assert (high - np.mean(returns)) / standard_error == pytest.approx(t, abs=1e-3)
