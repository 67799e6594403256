"""The maths and the replay of the Q-learners, against reference values and naive versions."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import DATA, Parts, exhaustive
from impala.agents.contracts import ActorInfo
from impala.agents.q.learner import replay_bytes
from impala.agents.q.loss import td_errors
from impala.envs.batch import EnvBatch
from impala.maths.q_learning import (
    double_q_errors,
    inverse_rescale_value,
    mixed_priorities,
    rescale_value,
)
from impala.replay.priorities import Priorities, SumTree


@pytest.mark.parametrize("case", json.loads((DATA / "n_step_double_q.json").read_text()))
def test_td_errors_match_rlax(case):
    q, target_q, rewards, discounts, expected = (
        torch.tensor(case[name], dtype=torch.float64)
        for name in ("q", "target_q", "rewards", "discounts", "td_errors")
    )
    actions = torch.tensor(case["actions"])
    errors = double_q_errors(q, target_q, actions, rewards, discounts, case["n"], case["rescale"])
    torch.testing.assert_close(errors, expected, rtol=0, atol=1e-8)


@given(st.floats(-1e6, 1e6, width=32))
def test_rescaling_follows_its_formula_and_inverts_in_float32(x):
    squashed = rescale_value(torch.tensor(x))
    formula = math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 0.001 * x
    assert float(squashed) == pytest.approx(formula, rel=1e-5, abs=1e-12)
    assert float(inverse_rescale_value(squashed)) == pytest.approx(x, rel=1e-5, abs=1e-12)


def test_a_sequences_priority_mixes_max_and_mean_of_its_valid_steps():
    errors, valid = torch.tensor([[1.0], [-3.0], [99.0]]), torch.tensor([[True], [True], [False]])
    assert float(mixed_priorities(errors, valid, 0.9)) == pytest.approx(0.9 * 3 + 0.1 * 2)


@given(
    capacity=st.sampled_from([1, 2, 7, 32, 33, 1025]),
    filled=st.floats(0.1, 3),
    alpha=st.sampled_from([0, 0.6, 1]),
    seed=st.integers(0, 99),
)
def test_sampling_follows_the_priorities_below_at_and_past_capacity(capacity, filled, alpha, seed):
    random, priorities = np.random.default_rng(seed), Priorities(capacity, alpha)
    truth = random.exponential(size=math.ceil(filled * capacity)) + 0.01
    for part in np.array_split(truth, 5):
        priorities.add(part)
    changed = random.permutation(len(truth))[:9]  # some of these have been overwritten
    truth[changed] = random.exponential(size=len(changed)) * 5 + 0.01
    priorities.update(changed, truth[changed])

    expected = truth**alpha * (np.arange(len(truth)) >= len(truth) - capacity)
    expected /= expected.sum()
    numbers = priorities.sample(5000, random)
    np.testing.assert_allclose(np.bincount(numbers, minlength=len(truth)), 5000 * expected, atol=2)
    weights = expected[numbers] ** -0.4
    np.testing.assert_allclose(
        priorities.importance_weights(numbers, 0.4), weights / weights.max(), rtol=1e-5
    )


@given(st.lists(st.sampled_from([0, 1e-300, 1e-9, 0.1, 1e12]), min_size=1, max_size=80).filter(any))
def test_rounding_never_picks_an_empty_leaf(masses):
    tree = SumTree(2000)
    tree.set(np.arange(len(masses)) * 25, np.array(masses))
    assert tree.leaves[tree.find(np.array([0, 1e-300, 0.3, 0.5, 1 - 1e-16, 1]))].all()


def q_parts(algorithm, **settings):
    defaults = {"warmup_steps": 0, "lr": 0, "envs_per_actor": 2, "alpha": 0}
    return Parts(algorithm=algorithm, **defaults | settings)


def counter(length, end):
    return {"env": "toy_envs:Counter-v0", "env_kwargs": {"length": length, "end": end}}


def everything_in(learner):
    """With α = 0 and a batch as large as the replay, the strata reach every entry."""
    return learner.sample()[1]


@pytest.mark.slow
@settings(max_examples=30)
@given(
    length=st.integers(1, 9),
    n=st.integers(1, 5),
    chunk_steps=st.integers(1, 6),
    end=st.sampled_from(["terminated", "truncated", "both"]),
)
def test_every_step_starts_one_window_that_stops_at_its_episodes_end(length, n, chunk_steps, end):
    parts = q_parts(
        "ape_x", **counter(length, end), n_step=n, chunk_steps=chunk_steps, gamma=0.5,
        batch_size=200,
    )  # fmt: skip
    for _ in range(chunks := 24 // chunk_steps):
        parts.learner.add(parts.chunk())
    batch = everything_in(parts.learner)
    starts, ends = batch.inputs["observation"].tolist()
    assert parts.learner.replay.priorities.added == 2 * (chunks * chunk_steps - n)
    assert len({(total, env) for _, total, env in starts}) == 2 * (chunks * chunk_steps - n)
    for column, (t, total, env) in enumerate(starts):
        steps = min(n, length - t)
        assert ends[column] == [t + steps, total + steps, env]
        assert batch.rewards[:, column].sum() == batch.valid[:, column].sum() == steps
        terminal = t + steps == length and end != "truncated"
        assert batch.discounts[:, column].prod() == (0 if terminal else 0.5**steps)


def test_an_n_step_return_belongs_to_its_oldest_step_and_a_time_limit_bootstraps():
    parts = q_parts(
        "ape_x", **counter(4, "truncated"), gamma=0.5, rescale_values=False, dueling=False
    )
    parts.network.head.weight.data.zero_()
    parts.network.head.bias.data.fill_(8)
    parts.learner.add(parts.chunk())
    batch = everything_in(parts.learner)
    errors, _ = td_errors(parts.network, parts.network, batch, parts.settings.agent)
    targets = dict(
        zip(batch.inputs["observation"][0, :, 0].tolist(), (errors[0] + 8).tolist(), strict=True)
    )
    assert targets == {0: 1.75 + 1, 1: 1.75 + 1, 2: 1.5 + 2, 3: 1 + 4}


@pytest.mark.slow
@settings(max_examples=20)
@given(episode=st.integers(1, 14), length=st.integers(1, 6), burn_in=st.integers(0, 4))
def test_sequences_overlap_cover_every_step_and_stay_in_their_episode(episode, length, burn_in):
    parts = q_parts(
        "r2d2", **counter(episode, "terminated"), length=length, burn_in=burn_in, batch_size=100,
        lstm_units=4,
    )  # fmt: skip
    for _ in range(4):
        parts.learner.add(parts.chunk())
    batch, learned = everything_in(parts.learner), set()
    for column, steps in enumerate(batch.valid.sum(0).tolist()):
        times, totals, _ = batch.inputs["observation"][:, column].T.tolist()
        start = int(times[burn_in])
        assert start % (length - length // 2) == 0 and steps == min(length, episode - start)
        expected = [max(0, t) for t in range(start - burn_in, start + steps + 1)]
        assert times[: len(expected)] == expected
        assert len({total - t for total, t in zip(totals, times, strict=True)}) == 1
        learned |= set(totals[burn_in : burn_in + steps])
    assert learned >= set(range(32 - length))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ape_x", "r2d2"])
@pytest.mark.parametrize(
    "env",
    [
        counter(5, "truncated"),
        {"env": "CartPole-v1"},
        {"game_name": "breakout", "chunk_steps": 100},
    ],
    ids=["time limit", "CartPole", "Breakout"],
)
def test_the_actors_first_priorities_are_those_that_the_learner_would_give(algorithm, env):
    """For R2D2 that needs the stored state, the burn-in and the last actions to be aligned."""
    sizes = {"length": 7, "burn_in": 3, "lstm_units": 16} if algorithm == "r2d2" else {}
    parts = q_parts(algorithm, **env, **sizes, alpha=1, batch_size=48, ladder_epsilon=1)
    torch.nn.init.normal_(parts.network.head.weight, std=0.3)
    for _ in range(4):
        parts.learner.add(parts.chunk())
    numbers, batch = parts.learner.sample()
    window = parts.settings.agent.window
    errors, _ = td_errors(parts.network, parts.network, batch, parts.settings.agent)
    np.testing.assert_allclose(
        mixed_priorities(errors.detach(), batch.valid[: window.learned], window.eta),
        parts.learner.replay.priorities.tree.leaves[numbers],
        rtol=1e-3, atol=1e-4,
    )  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack", "replaysize"), [(4, 150), exhaustive(4, 2000), (1, 150), exhaustive(3, 151)]
)
def test_frame_stacks_are_rebuilt_exactly_after_wrap_around_and_lost_chunks(
    stack, replaysize, monkeypatch
):
    shown, step = [], EnvBatch.step

    def recording(envs, actions):
        before = [x.tobytes() for x in envs.observations["observation"]]
        outcome = step(envs, actions)
        ends = zip(
            outcome.ended,
            envs.final_observations["observation"],
            envs.observations["observation"],
            strict=True,
        )
        shown.extend(
            zip(before, [(x if ended else y).tobytes() for ended, x, y in ends], strict=True)
        )
        return outcome

    monkeypatch.setattr(EnvBatch, "step", recording)
    parts = q_parts(
        "ape_x", game_name="breakout", n_step=1, ladder_epsilon=1, replaysize=replaysize,
        stack_images=stack, image_dim=42, batch_size=600,
    )  # fmt: skip
    episodes = 0
    for index in range(22):
        chunk = parts.chunk()
        if index % 7 != 5:
            episodes += len(parts.learner.add(chunk).episodes)
        starts, ends = everything_in(parts.learner).inputs["observation"].numpy()
        assert {(x.tobytes(), y.tobytes()) for x, y in zip(starts, ends, strict=True)} <= set(shown)
    assert episodes >= 2


@pytest.mark.parametrize("algorithm", ["dqn", "ape_x", "r2d2"])
def test_a_million_atari_steps_fit_in_seven_and_a_half_gigabytes(algorithm):
    parts = Parts(algorithm=algorithm, game_name="pong", replaysize=1_000_000, envs_per_actor=1)
    replay = parts.learner.replay
    arrays = [*replay._rows.values(), *replay._entries.values(), *replay.priorities.tree._levels]
    held = sum(array.nbytes for array in arrays)
    assert 1_000_000 * 84 * 84 < held <= 7.5e9
    assert replay_bytes(parts.network, parts.settings.agent) == pytest.approx(held, rel=0.001)


@pytest.mark.parametrize("ratio", [0.25, 3])
def test_the_learner_keeps_to_its_samples_per_insert(ratio):
    parts = q_parts("ape_x", env="CartPole-v1", samples_per_insert=ratio, batch_size=8)
    for _ in range(12):
        parts.learner.add(parts.chunk())
        while parts.learner.ready():
            parts.learner.update(0)
        assert parts.learner.updates == parts.learner.replay.priorities.added * ratio // 8


def test_an_update_changes_the_priorities_and_anneals_beta():
    parts = q_parts("ape_x", env="CartPole-v1", alpha=1, lr=1e-3, beta_steps=1000)
    parts.learner.add(parts.chunk())
    before = parts.learner.replay.priorities.tree.leaves.copy()
    betas = [parts.learner.update(step)["beta"] for step in (0, 500, 5000)]
    assert betas == pytest.approx([0.4, 0.7, 1])
    assert (parts.learner.replay.priorities.tree.leaves != before)[:10].all()


def test_the_ladder_spans_all_environments_of_all_actors():
    config = q_parts("ape_x", env="CartPole-v1").settings.agent
    ladder = [config.epsilons(config.order(ActorInfo(9, rank, 3), 0), 2) for rank in range(3)]
    np.testing.assert_allclose(np.ravel(ladder), [0.4 ** (1 + 7 * i / 5) for i in range(6)])
    assert config.epsilons(config.order(ActorInfo(0, 0, 1), 0), 1).tolist() == [0.4]
