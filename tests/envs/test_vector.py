"""Vector environments give the learner the transitions that their slots would give alone."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import impala
from helpers import ROOT, Parts, read_metrics
from toy_envs import Counter

ENDS = [(1, "terminated"), (3, "truncated"), (4, "terminated"), (9, "truncated")]
MODES = ["NextStep", "SameStep", "Disabled", "NextStep, wrapped"]


class Counts(Counter):
    """Shows [step in the episode, steps ever, the episode's length], and pays the steps ever."""

    def observe(self):
        return np.array([self.t, self.total, self.length], np.float32)

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        return observation, float(self.total), *ends, {"t": self.t}


def vector(mode):
    slots = [partial(Counts, length, end=end) for length, end in ENDS]
    env = SyncVectorEnv(slots, copy=False, autoreset_mode=mode.split(",")[0])
    return VectorWrapper(env) if "wrapped" in mode else env


def unrolls(chunks, **keywords):
    """Each unroll, by its environment's episode length and its first step."""
    parts, found = Parts(length=5, **keywords), {}
    names = ("observation", "first", "last_reward", "reward", "terminal", "final_value")
    for _ in range(chunks):
        arrays = parts.chunk().arrays
        for column, (_, total, length) in enumerate(arrays["observation"][0].tolist()):
            assert (length, total) not in found
            found[length, total] = {
                name: arrays[name][:, column]
                for name in (*names, "episode_return", "episode_length")
            }
    return found


@pytest.mark.parametrize("mode", MODES)
def test_impala_gets_the_unrolls_of_the_unvectorised_environments(mode):
    alone = {}
    for length, end in ENDS:
        alone |= unrolls(10, env=partial(Counts, length, end=end), envs_per_actor=1)
    together = unrolls(6, env=partial(vector, mode))
    assert len(together) == 24
    torch.testing.assert_close(together, {key: alone[key] for key in together})
    for length, _ in ENDS:
        starts = sorted(total for other, total in together if other == length)
        assert len(starts) > 2 and starts == list(range(0, 5 * len(starts), 5))


def test_recurrent_states_stay_with_their_unrolls_when_reset_steps_are_left_out():
    parts = Parts(env=partial(vector, MODES[-1]), length=5, lstm=True, batch_size=12)
    for _ in range(3):
        parts.learner.add(parts.chunk())
    assert parts.learner.update(0)["abs_log_rho"] < 1e-6


@pytest.mark.parametrize("mode", MODES)
def test_a_q_learner_replays_only_true_transitions(mode):
    parts = Parts(
        env=partial(vector, mode), algorithm="ape_x", n_step=1, gamma=0.5, chunk_steps=20,
        batch_size=2000, replaysize=1000,
    )  # fmt: skip
    parts.learner.add(parts.chunk({"rank": 0, "actors": 1}))
    batch = parts.learner.sample()[1]
    before, after = batch.inputs["observation"]
    assert (after - before == torch.tensor([1, 1, 0])).all() and (
        batch.rewards == after[:, 1]
    ).all()
    terminated = (after[:, 0] == after[:, 2]) & torch.isin(after[:, 2], torch.tensor([1, 4]))
    assert (batch.discounts[0] == 0.5 * ~terminated).all() and len(after[:, 2].unique()) == 4


@pytest.mark.parametrize("mode", MODES)
def test_the_last_info_is_logged(mode):
    impala.train(env=partial(vector, mode), log_info="t", actors=0, total_steps=100, logdir="logs")
    rows = read_metrics(key="episode_return")
    assert {row["info/t"] for row in rows} == {1, 3, 4, 9}
    assert all(row["info/t"] == row["episode_length"] for row in rows)


def envpool_cartpole():
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=16, num_threads=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_envpools_cartpole_is_solved(cli):
    result = impala.train(env=envpool_cartpole, actors=0, target_score=475, total_steps=400_000)
    assert result.reason == "target_score"
    status, output, _ = cli("eval", "--episodes", 2, "--json")
    assert status == 0 and json.loads(output)["mean"] > 200


def test_gymnasiums_own_vectorised_cartpole_pays_one_for_every_step():
    parts = Parts(env=lambda: gym.make_vec("CartPole-v1", 3), length=100)
    arrays = parts.chunk().arrays
    assert arrays["terminal"].sum() > 3 and (arrays["reward"] == 1).all()
    assert arrays["observation"][arrays["first"]].abs().max() <= 0.05


@pytest.mark.slow
def test_the_pettingzoo_example_trains_and_evaluates(cli, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    status, _, error = cli(
        "--env", "examples.pettingzoo_parallel:pursuit()", "--actors", 0, "--logdir", "logs",
        "--env_kwargs", "{n_pursuers: 3, max_cycles: 20}", "--total_steps", 400,
    )  # fmt: skip
    assert status == 0, error
    lengths = [row["episode_length"] for row in read_metrics(key="episode_return")]
    assert len(lengths) % 3 == 0 and set(lengths) == {20}
    assert cli("eval", "--episodes", 2)[0] == 0
