"""The `smooth` torso, whose kernels carry what they learn to the places nearby."""

import itertools
import math

import pytest
import torch

import impala
from helpers import Parts, load
from impala.networks.torsos import SmoothConv2d, convolutional


def roughness(kernels):
    """The mean squared difference between neighbours, which is 1 for independent entries."""
    return (kernels.diff(dim=-1).square().mean() / (2 * kernels.square().mean())).item()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_blur_is_a_gaussian_within_each_kernel(layout):
    kernels = torch.zeros(3, 2, 8, 8).contiguous(memory_format=layout)
    kernels[1, 0, 2, 5] = 1
    SmoothConv2d(2, 3, 8, 4).smooth(kernels)
    expected = torch.zeros(3, 2, 8, 8)
    for y, x in itertools.product(range(8), repeat=2):
        expected[1, 0, y, x] = math.exp(-((y - 2) ** 2 + (x - 5) ** 2) / (2 * 1.6**2))
    torch.testing.assert_close(kernels / kernels.max(), expected)


@pytest.mark.parametrize(("network", "keeps"), [("smooth", True), ("shallow", False)])
def test_a_ball_that_moves_by_a_pixel_keeps_its_features(network, keeps):
    torch.manual_seed(0)
    images = torch.zeros(2, 4, 84, 84)
    images[0, :, 41, 41] = images[1, :, 41, 42] = 1
    likeness = torch.cosine_similarity(*convolutional(network, (4, 84, 84), True)(images), dim=0)
    assert (likeness > 0.9) == keeps


def test_the_blur_fades_out_and_a_resume_remembers_how_far():
    layer, resumed = SmoothConv2d(1, 1, 4, 2), SmoothConv2d(1, 1, 4, 2)
    sharp = torch.eye(4).view(1, 1, 4, 4)
    layer.smooth(blurred := sharp.clone())
    for expected in ((sharp + blurred) / 2, sharp, sharp):
        for _ in range(4000):
            layer.smooth(sharp.clone())
        resumed.load_state_dict(layer.state_dict())
        resumed.smooth(got := sharp.clone())
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)


def test_the_learners_steps_are_smooth_too():
    roughnesses = {}
    for network in ("smooth", "shallow"):
        parts = Parts(game_name="breakout", network=network, envs_per_actor=2, batch_size=2)
        weight = parts.network.encoder.torsos[0][0].weight
        before = weight.detach().clone()
        parts.learner.add(parts.chunk())
        parts.learner.update(0)
        roughnesses[network] = roughness(weight.detach() - before)
    assert roughnesses["smooth"] < 0.25 < roughnesses["shallow"]


@pytest.mark.parametrize("lr", [0, 1e-3])
def test_the_blur_fades_only_with_real_steps(lr):
    parts = Parts(game_name="breakout", envs_per_actor=2, batch_size=2, lr=lr)
    sharpness = parts.network.encoder.torsos[0][0].sharpness
    before = sharpness.item()
    parts.learner.add(parts.chunk())
    parts.learner.update(0)
    assert (sharpness.item() > before) == bool(lr)


@pytest.mark.slow
def test_init_from_keeps_the_checkpoints_shallow_torso():
    flags = {"game_name": "pong", "actors": 0, "envs_per_actor": 1, "total_steps": 16}
    impala.train(**flags, network="shallow", seed=1, run_dir="old")
    impala.train(**flags, init_from="old/checkpoint.pt", seed=2)
    torch.testing.assert_close(load()["network"], load("old/checkpoint.pt")["network"])
