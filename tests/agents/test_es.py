"""Evolution Strategies: its maths by hand, its repeatability, and its flags."""

import json
import math
import shlex
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import impala
from benchmarks.watching import wait_for
from helpers import Parts, assert_same_tensors, exhaustive, load, read_metrics
from impala.agents.contracts import ActorInfo
from impala.agents.es import population
from impala.atari.game import Atari
from impala.maths.ranks import centred_ranks, log_utilities, mirrored_gradient
from toy_envs import Target

SMALL = {"algorithm": "es", "env": "CartPole-v1", "n": 8, "max_episode_length": 30}


def test_both_rank_transforms_by_hand():
    returns = np.array([3.0, -1, 10, 3, 0, 7])  # ranks 3.5, 6, 1, 3.5, 5, 2
    np.testing.assert_allclose(centred_ranks(returns), [0, -0.5, 0.5, 0, -0.3, 0.3], atol=1e-12)
    tied = math.log(4 / 3.5)
    raw = np.array([tied, 0, math.log(4), tied, 0, math.log(2)]) / math.log(4)
    np.testing.assert_allclose(log_utilities(returns), raw - raw.mean())
    for transform in (centred_ranks, log_utilities):
        np.testing.assert_allclose(transform(np.full(4, 2.0)), 0, atol=1e-12)


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=30))
def test_ranks_agree_with_counting(values):
    n = len(values)
    ranks = [sum(y > x for y in values) + (values.count(x) + 1) / 2 for x in values]
    centred = [(n - rank) / (n - 1) - 0.5 for rank in ranks]
    raw = np.array([max(0, math.log(n / 2 + 1) - math.log(rank)) for rank in ranks])
    np.testing.assert_allclose(centred_ranks(np.array(values, float)), centred, atol=1e-12)
    np.testing.assert_allclose(
        log_utilities(np.array(values, float)) * math.log(n / 2 + 1), raw - raw.mean(), atol=1e-12
    )


@pytest.mark.parametrize("transform", [centred_ranks, log_utilities, lambda returns: returns])
def test_the_estimate_points_along_a_quadratics_gradient(transform):
    theta, curvature = torch.linspace(-1, 2, 10), torch.linspace(0.5, 3, 10)
    noises = [population.noise(2**40 + index, 10) for index in range(1000)]
    members = torch.stack([theta + sign * 0.01 * noise for noise in noises for sign in (1, -1)])
    returns = -(curvature * members.square()).sum(1).double().numpy()
    estimate = mirrored_gradient(transform(returns), noises, 0.01)
    assert torch.cosine_similarity(estimate, -2 * curvature * theta, 0) > 0.98


@pytest.mark.parametrize("references", [0, 16])
def test_a_batch_of_members_computes_what_each_does_alone(references):
    network = Parts(**SMALL, virtual_batch_norm=references).network
    theta = population.flatten(network.evolved_weights())
    members = torch.stack([theta + 0.3 * population.noise(i, len(theta)) for i in range(5)])
    observations = population.noise(9, 20).view(5, 4)
    together = population.many_members(network, members)({"observation": observations})
    for member, observation, logits in zip(members, observations, together, strict=True):
        alone = population.one_member(network, member[None])({"observation": observation[None]})
        torch.testing.assert_close(alone[0], logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_each_model_is_standardised_on_the_reference_batch():
    network = Parts(algorithm="es", actors=0, image_dim=21, virtual_batch_norm=16).network
    references, theta = network.reference_batch(), population.flatten(network.evolved_weights())
    assert len(references["observation"].flatten(1).unique(dim=0)) > 8
    population.assign(network, theta + 5 * population.noise(0, len(theta)))
    layer, outputs = network.encoder.torsos[0][2][1], []
    layer.register_forward_hook(lambda _, __, x: outputs.append(x - layer.shift))
    network.encoder(references)
    torch.testing.assert_close(outputs[0].mean((0, 2, 3)), torch.zeros(32), atol=1e-3, rtol=0)
    torch.testing.assert_close(
        outputs[0].square().mean((0, 2, 3)), torch.ones(32), atol=0.01, rtol=0
    )


def play_generation(parts):
    orders = []
    while (order := parts.learner.order(ActorInfo(0, 0, 1))) is not None:
        assert not parts.learner.ready()
        orders.append(order)
        parts.learner.add(parts.chunk(order))
    return orders


def test_momentum_and_both_decays_act_as_their_formulas_say():
    parts = Parts(**SMALL, lr=0.5, lr_decay=0.1, momentum=0.75, weight_decay=0.9, alt_rank=True)
    theta = population.flatten(parts.network.evolved_weights())
    velocity = torch.zeros_like(theta)
    for generation in range(2):
        returns, noises = {}, {}
        while (order := parts.learner.order(ActorInfo(0, 0, 1))) is not None:
            parts.learner.add(chunk := parts.chunk(order))
            for i, member in enumerate(parts.settings.agent.members(order["task"])):
                returns[member] = float(chunk.arrays["episode_return"][i])
                noise = population.noise(int(chunk.arrays["noise_index"][i]), len(theta))
                noises[member] = noise * (-1) ** member
        parts.learner.update(0)
        ranks = centred_ranks(np.array([returns[member] for member in range(8)]))
        gradient = sum(ranks[m] * noises[m] for m in range(8)) / (8 * parts.settings.agent.sigma)
        velocity = 0.75 * velocity + 0.25 * gradient
        theta = 0.9 * theta + 0.5 * 0.1**generation * velocity
        torch.testing.assert_close(population.flatten(parts.network.evolved_weights()), theta)


def test_the_cap_follows_the_last_generations_mean_length():
    parts = Parts(
        algorithm="es", env="toy_envs:Counter-v0", env_kwargs={"length": 7}, n=2,
        variable_ep_len=True, max_episode_length=99,
    )  # fmt: skip
    assert {order["cap"] for order in play_generation(parts)} == {99}
    parts.learner.update(0)
    assert {order["cap"] for order in play_generation(parts)} == {14}


@pytest.mark.parametrize(("matched", "seeds"), [(True, 1), (False, 4)])
def test_environment_seeds_are_shared_by_a_pair_or_by_the_generation(matched, seeds):
    parts = Parts(
        algorithm="es", env="toy_envs:Counter-v0", env_kwargs={"seed_log": "seeds"}, n=6,
        match_env_seeds=matched,
    )  # fmt: skip
    Path("seeds").write_text("")
    for _ in range(2):
        play_generation(parts)
        parts.learner.update(0)
    assert len(set(Path("seeds").read_text().split())) == 2 * seeds


def test_a_seeded_atari_episode_does_not_depend_on_earlier_ones():
    def play(env, seed):
        frames = [env.reset(seed=seed)[0]]
        return frames + [env.step(t * seed % 4)[0] for t in range(60)]

    for game in ("breakout", "ms_pacman"):
        used = Atari(game, sticky_actions=0.25)
        play(used, 1)
        np.testing.assert_array_equal(play(used, 3), play(Atari(game, sticky_actions=0.25), 3))


@pytest.mark.slow
def test_the_weights_are_the_same_for_any_workers_kills_and_resumes(program):
    run = program(**SMALL, actors=3, save_path="killed.pt", checkpoint_seconds=0.3, logdir="killed")
    run.wait_for_steps(2000)
    run.actors()[0].send_signal(signal.SIGSTOP)  # so that it surely dies with a task in hand
    wait_for(lambda: run.progress()["actor_restarts"] == 1)
    run.wait_for_steps(500)
    run.close()

    goal = {**SMALL, "total_steps": load("killed.pt")["step"] + 1000}
    impala.train(**goal, actors=2, save_path="killed.pt")
    expected = load("killed.pt")
    for actors in (0, 1):
        impala.train(**goal, actors=actors, save_path=f"{actors}.pt")
        assert load(f"{actors}.pt")["step"] == expected["step"]
        assert_same_tensors(load(f"{actors}.pt")["network"], expected["network"])
    generations = [row["generation"] for row in read_metrics("killed", "unperturbed_return")]
    assert generations == list(range(expected["learner"]["updates"]))


@pytest.mark.slow
@pytest.mark.parametrize(("actors", "score", "in_eval"), [(0, 100, 80), exhaustive(2, 475, 400)])
def test_cartpole_and_the_tools(cli, actors, score, in_eval):
    flags = shlex.split("-a es --env-name CartPole-v1 --checkpoint-dir kept --logdir logs --silent")
    limits = ("--target_score", score, "--total_steps", 3e6)
    assert cli(*flags, "--actors", actors, *limits) == (0, "", "")
    unperturbed = [row["episode_return"] for row in read_metrics(key="unperturbed_return")]
    assert read_metrics()[-1]["score"] == pytest.approx(np.mean(unperturbed[-20:]))
    assert np.mean(unperturbed[-20:]) >= score

    checkpoint = ("--load_path", "kept/checkpoint.pt")
    played = json.loads(cli("eval", *checkpoint, "--json", "--episodes", 5)[1])
    assert played["mean"] >= in_eval
    assert cli("plot", "logs")[0] == 0
    saved = Path("kept/checkpoint.pt").read_bytes()
    status, printed, _ = cli("-a", "es", "--restore", "kept", "--test")
    assert status == 0 and "mean" in printed and Path("kept/checkpoint.pt").read_bytes() == saved
    updates = load("kept/checkpoint.pt")["learner"]["updates"] + 1
    assert cli(*flags, "--restore", "--actors", 0, "--max-gradient-updates", updates)[0] == 0
    assert load("kept/checkpoint.pt")["learner"]["updates"] == updates


@pytest.mark.slow
def test_continuous_actions_find_the_best():
    space = spaces.Box(np.float32([10, -4]), np.float32([20, 0]))
    impala.train(
        algorithm="es", env=lambda: Target(space, [17, -3]), actors=0, max_gradient_updates=80,
        lr_decay=0.95,
    )  # fmt: skip
    np.testing.assert_allclose(impala.load_policy("checkpoint.pt").act(0), [17, -3], atol=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("a3c_net", [False, True])
def test_atari_with_virtual_batch_normalisation(a3c_net, cli):
    impala.train(
        algorithm="es", actors=0, n=2, max_gradient_updates=1, max_episode_length=20, noop_init=0,
        a3c_net=a3c_net, virtual_batch_norm=8, stack_images=2, image_dim=42, act_by_argmax=True,
    )  # fmt: skip
    assert load()["config"]["network"] == ("shallow" if a3c_net else "elu") and load()["step"] == 60
    policy = impala.load_policy("checkpoint.pt")
    observation = policy.make_env().reset(seed=0)[0]
    assert observation.shape == (42, 42, 2) and policy.act(observation) == policy.logits.argmax()
    if not a3c_net:
        assert cli("export")[0] == 0
        session = onnxruntime.InferenceSession("policy.onnx")
        (logits,) = session.run(["logits"], {"observation": observation[None]})
        np.testing.assert_allclose(logits[0], policy.logits, atol=1e-3)
