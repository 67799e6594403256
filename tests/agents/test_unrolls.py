"""What reaches the loss: the faults that other trainers had without any error."""

import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import impala
from benchmarks.watching import wait_for
from helpers import Parts, exhaustive, load, read_metrics, read_tensorboard
from impala.agents.impala import learner as learner_module
from impala.agents.impala.loss import impala_loss
from impala.core.arrays import ArraySpec
from impala.replay.unrolls import UnrollRing

COUNTER = "toy_envs:Counter-v0"


@pytest.fixture
def batches(monkeypatch):
    """Each batch that the learner of `impala.train` takes a loss on, with that loss."""
    seen = []

    def spy(network, batch, *rest):
        loss = impala_loss(network, batch, *rest)
        seen.append(({name: array.clone() for name, array in batch.items()}, loss))
        return loss

    monkeypatch.setattr(learner_module, "impala_loss", spy)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("actors", "batch_size"), [(0, 2), (2, 5)])
def test_every_transition_reaches_the_loss_once_and_none_is_false(batches, actors, batch_size):
    impala.train(
        env=COUNTER, env_kwargs={"length": 7}, actors=actors, envs_per_actor=3, length=5,
        batch_size=batch_size, replay_ratio=0, total_steps=1500, deterministic=True,
    )  # fmt: skip
    steps = {}
    for batch, loss in batches:
        assert loss.advantages.shape == (5, batch_size)
        for in_episode, ever, identity in batch["observation"][:-1].flatten(0, 1).tolist():
            assert in_episode == ever % 7  # never the final observation
            steps.setdefault(identity, []).append(ever)
        assert (batch["reward"] == 1).all()
    assert len(steps) == 3 * max(actors, 1)
    assert all(sorted(seen) == list(range(len(seen))) for seen in steps.values())
    assert sum(map(len, steps.values())) == 1500


@pytest.mark.parametrize(("end", "advantage"), [("truncated", 0), ("terminated", -1), ("both", -1)])
def test_a_time_limit_bootstraps_from_the_final_observation(monkeypatch, end, advantage):
    # V is 1 up to and at the cut, and 100 in the next episode.
    def encode(self, inputs):
        in_episode, ever, _ = inputs["observation"].unbind(-1)
        return torch.where(in_episode == ever, 1.0, 100.0)[:, None].expand(-1, 128)

    monkeypatch.setattr("impala.networks.policy_network.PolicyNetwork._encode", encode)
    monkeypatch.setattr(
        "impala.networks.normalizers.ValueHead.forward", lambda _, x, task=None: x[..., 0]
    )
    parts = Parts(
        env=COUNTER, env_kwargs={"reward": 0, "end": end}, length=5, gamma=1, vtrace_lambda=1
    )
    loss = impala_loss(parts.network, parts.chunk().arrays, parts.settings.agent)
    torch.testing.assert_close(loss.advantages[:3], torch.full((3, 8), float(advantage)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", [exhaustive("CartPole-v1"), "Pendulum-v1", exhaustive("toy_envs:Catch-v0")]
)
def test_at_lr_0_the_learner_repeats_the_actors_log_probabilities(batches, env):
    sizes = {"env": env, "lstm": True, "envs_per_actor": 3, "length": 7, "batch_size": 4}
    # Some training first, so that the memory matters.
    impala.train(**sizes, actors=0, total_steps=1000, lr=3e-3, replay_ratio=1)
    batches.clear()
    impala.train(actors=2, total_steps=3500, lr=0)
    assert any(batch["first"][1:].any() for batch, _ in batches)
    assert any(batch["state"].any() for batch, _ in batches)
    assert max(loss.log_rhos.abs().max() for _, loss in batches) < 1e-4


@pytest.mark.slow
def test_actors_act_on_published_weights_with_a_bounded_lag(monkeypatch):
    published, errors, lags = {}, [], []

    def spy(network, batch, config, *rest):
        published[len(published)] = {k: v.clone() for k, v in network.state_dict().items()}
        (version,) = batch["version"].unique().tolist()
        twin.load_state_dict(published[version])
        errors.append(impala_loss(twin, batch, config).log_rhos.abs().max())
        lags.append(len(published) - 1 - version)
        return impala_loss(network, batch, config, *rest)

    twin = Parts(env="CartPole-v1").network
    monkeypatch.setattr(learner_module, "impala_loss", spy)
    impala.train(
        env="CartPole-v1", actors=2, batch_size=8, replay_ratio=0, total_steps=30_000, device="cpu"
    )
    assert max(errors) < 1e-4
    assert sum(lags) / len(lags) <= 2.1


@pytest.mark.slow
def test_streams_differ_across_environments_actors_restarts_resumes_and_evaluation(
    program, tmp_path
):
    log = tmp_path / "seeds"
    run = program(env=COUNTER, env_kwargs={"seed_log": str(log)}, envs_per_actor=2)
    wait_for(lambda: log.exists() and len(log.read_text().split()) == 4)
    run.wait_for_steps()
    run.actors()[0].kill()
    wait_for(lambda: len(log.read_text().split()) == 6)
    run.process.send_signal(signal.SIGTERM)
    run.finish(143)
    impala.train(actors=0, total_steps=load()["step"] + 1)
    program("eval", episodes=2, seed=123).finish()
    seeds = log.read_text().split()
    assert len(seeds) == len(set(seeds)) == 10


@pytest.mark.slow
def test_ten_episodes_log_ten_rows():
    impala.train(env=COUNTER, actors=1, envs_per_actor=1, length=5, total_steps=30, logdir="logs")
    rows = read_metrics(key="episode_return")
    assert [(r["step"], r["episode_return"], r["episode_length"]) for r in rows] == [
        (step, 3, 3) for step in range(3, 31, 3)
    ]
    assert [(e.step, e.value) for e in read_tensorboard().Scalars("episode/return")] == [
        (step, 3) for step in range(3, 31, 3)
    ]


@pytest.mark.parametrize(("keywords", "target"), [({}, 7), ({"clip_rewards": True}, 1)])
def test_rewards_are_not_clipped_outside_atari(keywords, target):
    parts = Parts(env=COUNTER, env_kwargs={"reward": 7, "length": 1}, **keywords)
    loss = impala_loss(parts.network, parts.chunk().arrays, parts.settings.agent)
    torch.testing.assert_close(loss.value_targets, torch.full_like(loss.value_targets, target))


@pytest.mark.parametrize("clip_from", ["learner", "actor"])
def test_the_ratio_clip_counts_from_the_policy_that_is_named(batches, clip_from):
    settings = {"replay_ratio": 6, "lr": 0.02, "normalize_values": False}
    parts = Parts(env="CartPole-v1", clip_from=clip_from, **settings)
    chunk = parts.chunk()
    chunk.arrays["log_prob"] += torch.linspace(-1, 1, 16)[:, None]  # as from an actor that lags
    chunk.arrays["reward"][:] = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
    parts.learner.add(chunk)
    while parts.learner.ready():
        parts.learner.update(0)

    first, first_terms = batches[0]
    start = first_terms.log_probs.detach() if clip_from == "learner" else first["log_prob"]
    counts = []
    for batch, terms in batches:
        order = [first["reward"][0].tolist().index(x) for x in batch["reward"][0].tolist()]
        ratios = (terms.log_probs.detach() - start[:, order]).exp()
        clipped = torch.where(terms.advantages > 0, ratios > 1.3, ratios < 0.7)
        torch.testing.assert_close(terms.policy_weights, terms.pg_advantages * ~clipped)
        counts.append(int(clipped.sum()))
    assert len(counts) == 7 and counts[-1] > 0
    assert (counts[0] == 0) == (clip_from == "learner")


def test_the_papers_loss_is_the_sum_of_its_three_terms():
    parts = Parts(config="paper", env="CartPole-v1", network="mlp")
    batch, network = parts.chunk().arrays, parts.network
    batch["log_prob"] += torch.linspace(-1, 1, 20)[:, None]
    features = network.encoder({"observation": batch["observation"].flatten(0, 1)}).view(21, 8, -1)
    policy = torch.distributions.Categorical(logits=network.policy(features[:-1]))
    values, log_probs = network.value(features), policy.log_prob(batch["action"][..., 0])
    vs, advantages = impala.vtrace(
        log_probs - batch["log_prob"],
        0.99 * ~batch["terminal"],
        batch["reward"],
        values[:-1],
        values[-1],
    )
    expected = -advantages * log_probs + 0.25 * (vs - values[:-1]) ** 2 - 0.01 * policy.entropy()
    torch.testing.assert_close(
        impala_loss(network, batch, parts.settings.agent).total, expected.sum()
    )


@pytest.mark.parametrize("envs", [8, 2])
@pytest.mark.parametrize(("ratio", "updates"), [(0, 10), (0.5, 15), (2, 30)])
def test_replay_ratio_adds_that_many_updates(ratio, updates, envs):
    result = impala.train(
        env=COUNTER, actors=0, envs_per_actor=envs, length=4, batch_size=8, total_steps=320,
        replay_ratio=ratio,
    )  # fmt: skip
    assert result.metrics["updates"] == updates


@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        ({"replay_ratio": 1}, [0, 0, 1, 0, 1, 1, 0, 1, 1]),
        ({"replay_ratio": 6}, [0, 0, 3, 2, 2, 3, 2, 2, 3]),
        ({"replay_ratio": 1, "deterministic": True}, [0, 0, 2, 0, 0, 2, 0, 0, 2]),
    ],
)
def test_replays_are_spread_between_the_chunks_of_a_batch(settings, updates):
    parts = Parts(env=COUNTER, envs_per_actor=2, batch_size=6, length=2, **settings)
    learner = parts.learner
    for expected in updates:
        before = learner.updates
        learner.add(parts.chunk())
        while learner.ready():
            learner.update(0)
        assert learner.updates - before == expected


@given(st.integers(1, 7), st.integers(1, 7), st.integers(1, 3))
def test_the_ring_hands_out_each_unroll_once_and_replays_only_recent_ones(envs, batch, depth):
    capacity = batch * depth + envs
    ring = UnrollRing({"id": ArraySpec((1, envs), torch.int64)}, capacity, torch.device("cpu"))
    taken = []
    for added in range(envs, 15 * envs, envs):
        ring.add({"id": torch.arange(added - envs, added)[None]})
        while ring.fresh >= batch:
            taken += ring.take_fresh(batch)["id"][0].tolist()
            replayed = set(ring.sample(batch, torch.Generator())["id"][0].tolist())
            assert len(replayed) == batch and replayed <= set(taken[-capacity:])
    assert taken == list(range(added // batch * batch))
