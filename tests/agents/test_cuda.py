"""The CUDA paths. Without a GPU, test_simulated_cuda.py runs them on a simulated one."""

import pytest
import torch

import impala
from helpers import Parts, assert_same_tensors, load
from impala.core.errors import NonFiniteError
from impala.networks.normalizers import SubtractMean
from impala.transport.host_weights import HostWeights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
real = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="too slow when simulated")

SMALL_PONG = {
    "game_name": "pong",
    "envs_per_actor": 2,
    "batch_size": 2,
    "length": 8,
    "replay_batches": 16,
}


def updates(parts, chunks, count, step=0):
    for _ in range(count):
        while not parts.learner.ready():
            parts.learner.add(next(chunks))
        yield parts.learner.update(step)


@pytest.mark.parametrize(
    "settings",
    [
        SMALL_PONG,
        SMALL_PONG | {"game_name": "pong,boxing"},
        SMALL_PONG | {"config": "efficient", "replay_batches": 4},
        {"env": "Pendulum-v1", "lstm": True, "lstm_units": 64, "batch_size": 8},
        {"env": "CartPole-v1", "optimizer": "rmsprop", "batch_size": 8},
    ],
    ids=["pong", "two games", "efficient", "lstm", "rmsprop"],
)
def test_in_float32_the_weights_match_the_cpus_after_ten_updates(settings, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = settings | {"replay_ratio": 1, "lr": 2e-4, "skip_unchanged": False, "bf16": False}
    cpu, gpu = Parts(**settings), Parts(**settings, device="cuda")
    start = {name: x.detach().clone() for name, x in cpu.network.named_parameters()}
    chunks = [cpu.chunk() for _ in range(5)]
    for parts in (cpu, gpu):
        list(updates(parts, iter(chunks), 10))
    for name, weight in gpu.network.named_parameters():
        expected = cpu.network.get_parameter(name)
        # A real GPU rounds otherwise, which can flip a ReLU or a ratio's clip.
        share = 0.1 if torch.backends.cuda.is_built() else 1e-3
        assert (weight.cpu() - expected).norm() <= share * (expected - start[name]).norm(), name


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="the test above sees the fault itself")
def test_a_padded_average_pool_avoids_the_kernel_whose_gradient_is_wrong(monkeypatch):
    parts = Parts(**SMALL_PONG, device="cuda")
    pool, contiguous = torch.nn.functional.avg_pool2d, []

    def spy(x, *arguments):
        if x.is_cuda:
            contiguous.append(x.is_contiguous())
        return pool(x, *arguments)

    monkeypatch.setattr(torch.nn.functional, "avg_pool2d", spy)
    list(updates(parts, iter(parts.chunk, None), 1))
    assert contiguous == [True]


def test_a_batch_that_grows_has_the_losses_of_the_cpu():
    settings = SMALL_PONG | {"batch_growth": 2, "replay_ratio": 1, "lr": 1e-7}
    cpu, gpu = Parts(**settings), Parts(**settings, device="cuda")
    chunks, losses = [cpu.chunk() for _ in range(16)], {cpu: [], gpu: []}
    for parts, found in losses.items():
        left = iter(chunks)
        for step in (0, 1_250_000):  # enough updates to record the graphs of both sizes
            rows = updates(parts, left, 10, step)
            found += [row["baseline_loss"] for row in rows if row]
        state = parts.learner.state_dict()
        assert state["growth"] == 2 and "all_action" in state
    # A GPU's results come late, so some are skipped.
    assert len(losses[gpu]) > 4
    for loss in losses[gpu]:
        assert any(loss == pytest.approx(x, rel=0.02) for x in losses[cpu])


def test_the_features_mean_moves_again_after_a_recorded_warm_up():
    parts = Parts(**SMALL_PONG, replay_ratio=0, resume_warmup=6 * 16, device="cuda")
    parts.learner.load_state_dict(parts.learner.state_dict())
    [layer] = [x for x in parts.network.modules() if isinstance(x, SubtractMean)]
    moved = [bool(layer.mean.any()) for _ in updates(parts, iter(parts.chunk, None), 6)]
    assert moved == [False] * 5 + [True]


def test_annealing_reaches_an_update_that_has_been_recorded():
    parts = Parts(
        **SMALL_PONG | {"entropy_cost": 8, "anneal_after": 100, "lr": 1e-7}, device="cuda"
    )
    chunks = iter(parts.chunk, None)
    for step, cost in ((0, 8), (100, 2)):
        *_, last = filter(None, updates(parts, chunks, 20, step))
        # So large a bonus dwarfs the other terms.
        assert last["total_loss"] == pytest.approx(-cost * last["entropy"], rel=0.1)


@pytest.mark.parametrize("exact", [True, False])
def test_only_whole_finite_versions_are_published(exact):
    parts = Parts(**SMALL_PONG, device="cuda")
    host, history = HostWeights(parts.network, exact), {}
    for _ in updates(parts, iter(parts.chunk, None), 8):
        now = parts.learner.updates
        history[now] = {name: x.cpu() for name, x in parts.network.state_dict().items()}
        version = host.update(now)
        assert version == now or not exact
        assert_same_tensors(host.arrays, history[version])
    parts.network.policy.weight.data[0, 0] = torch.nan
    with pytest.raises(NonFiniteError):
        for version in range(10**6):
            host.update(version)
            assert host.arrays["policy.weight"].isfinite().all()


def test_a_diverging_run_ends_and_leaves_a_finite_checkpoint():
    with pytest.raises(impala.RunError, match="non-finite"):
        impala.train(env="Pendulum-v1", device="cuda", actors=0, lr=1e30, checkpoint_seconds=1e-3)
    assert all(x.isfinite().all() for x in load()["network"].values())


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("impala", {"lstm": True, "actors": 1, "actor_device": "cuda"}),
        ("dqn", {"warmup_steps": 200, "actor_device": "cuda"}),
        ("ape_x", {"warmup_steps": 200, "actors": 0}),
        ("r2d2", {"warmup_steps": 200, "actors": 0, "length": 8, "actor_device": "cuda"}),
        ("es", {"actors": 0, "n": 4, "virtual_batch_norm": 4, "actor_device": "cuda"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_algorithm_resumes_across_devices(algorithm, settings):
    here = {} if algorithm == "dqn" else {"actors": 0}
    impala.train(
        algorithm=algorithm, env="CartPole-v1", device="cuda", max_gradient_updates=4, **settings
    )
    for device, count in (("cpu", 8), ("cuda", 12)):
        before = load()["network"]
        assert all(x.is_cpu for x in before.values())
        result = impala.train(device=device, max_gradient_updates=count, **here)
        assert result.metrics["updates"] == count and result.metrics["grad_norm"] >= 0
        assert any(not x.equal(before[name]) for name, x in load()["network"].items())


@pytest.mark.parametrize("actors", [0, pytest.param(2, marks=real)])
def test_an_exact_resume(actors):
    settings = SMALL_PONG | {"device": "cuda", "actors": actors, "deterministic": True}
    impala.train(**settings, total_steps=192, save_path="unbroken.pt")
    impala.train(**settings, total_steps=96)
    impala.train(**settings, total_steps=192)
    assert_same_tensors(load()["network"], load("unbroken.pt")["network"])


@real
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cuda_graph": False},
        {"bf16": True, "lstm": True},
        {"compile": True},
        {"actor_device": "cuda"},
        {"optimizer": "torch.optim:AdamW"},
    ],
    ids=str,
)
def test_learns_pixels_and_resumes_on_the_cpu(settings):
    result = impala.train(
        env="toy_envs:Catch-v0", device="cuda", actors=2, total_steps=40_000, **settings
    )
    assert result.score >= 0.8
    assert impala.train(device="cpu", actors=0, total_steps=42_000).score >= 0.6


@real
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("dqn", {"epsilon_steps": 2000, "total_steps": 200_000}),
        ("ape_x", {"actors": 2, "total_steps": 200_000}),
        ("r2d2", {"actors": 2, "total_steps": 200_000}),
        ("es", {"actors": 2, "virtual_batch_norm": 16, "max_gradient_updates": 300}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_other_algorithms_learn(algorithm, settings):
    task = {"env": "CartPole-v1", "gpu": True, "target_score": 100}
    assert impala.train(algorithm=algorithm, **task, **settings).reason == "target_score"


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="only the simulated device counts")
@pytest.mark.parametrize(
    ("settings", "most_waits", "most_operations"),
    [
        ({"network": "shallow"}, 1, 170),
        ({"network": "shallow", "deterministic": True}, 1, 170),
        ({}, 1, 180),
        ({"algorithm": "r2d2", "warmup_steps": 200, "envs_per_actor": 8}, 2, 1074),
    ],
    ids=["shallow", "deterministic", "smooth", "r2d2"],
)
def test_the_cost_of_an_update(settings, most_waits, most_operations, monkeypatch):
    from simulated_cuda import counts

    monkeypatch.setattr("impala.transport.host_weights._SECONDS_BETWEEN_COPIES", 0)
    sizes = {"envs_per_actor": 2, "batch_size": 2}
    parts = Parts(game_name="pong", device="cuda", **sizes | settings)
    acting = parts.learner.acting_network or parts.network
    host = HostWeights(acting, exact="deterministic" in settings)
    chunks = [parts.chunk() for _ in range(8)]
    totals = []
    for _ in updates(parts, iter(chunks), 8):
        host.update(parts.learner.updates)
        totals.append(counts())
    each = {name: (totals[7][name] - totals[3][name]) / 4 for name in totals[0]}
    print(settings, each)
    assert each["backward_passes"] == 1 and each["non_blocking_pageable"] == 0
    assert each["blocking_to_host"] + each["blocking_to_device"] <= most_waits
    assert each["operations"] <= most_operations
