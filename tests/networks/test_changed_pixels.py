"""Skipping unchanged pixels, against the plain encoder."""

import numpy as np
import pytest
import torch

from helpers import Parts
from impala.agents.impala.loss import impala_loss
from impala.envs.spaces import Part
from impala.networks import changed_pixels
from impala.networks.cells import GridLayer
from impala.networks.changed_pixels import StepEncoder, UnrollEncoder, suits
from impala.networks.config import NetworkConfig
from impala.networks.encoder import Encoder


def encoder_for(shape, dtype="uint8", channels_first=False, **settings):
    part = Part((), "image", shape, dtype, channels_first, scale=255.0)
    return Encoder((part,), NetworkConfig(**settings))


def flickering(random, steps, width, shape):
    """Images [T, B, ...] in which anything from no byte to most of the screen changes in a step."""
    images = np.empty((steps, width, *shape), np.uint8)
    screens = np.repeat(random.integers(256, size=(1, *shape), dtype=np.uint8), width, 0)
    most = random.choice([1, 3, 30, 3000])
    for t in range(steps):
        for screen in screens:
            spots = random.integers(screen.size, size=random.integers(most + 1))
            screen.reshape(-1)[spots] += np.uint8(random.integers(1, 256))
        images[t] = screens
    return torch.from_numpy(images)


def random_case(seed):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    shape = (*(4 * int(n) for n in random.integers(9, 22, 2)), int(random.choice([1, 2, 4, 8])))
    encoder = encoder_for(
        shape,
        network=str(random.choice(["smooth", "shallow", "nature"])),
        normalize_observations=bool(random.integers(4)),
        normalize_features=bool(random.integers(2)),
    )
    images = flickering(random, int(random.integers(2, 8)), int(random.integers(1, 5)), shape)
    with torch.no_grad():
        for name, array in encoder.state_dict().items():
            if name.endswith(("bias", "mean", "gain")):
                array += 0.1 * torch.rand_like(array)
    return encoder, images


def gradients(network, loss):
    return torch.autograd.grad(loss, list(network.parameters()))


def assert_close(got, expected, share=1e-4):
    assert (got - expected).norm() <= share * expected.norm()


@pytest.mark.parametrize("seed", range(30))
def test_unrolls_get_the_plain_features_and_gradients(seed):
    encoder, images = random_case(seed)
    inputs = {"observation": images.flatten(0, 1)}
    expected, got = encoder(inputs), UnrollEncoder(encoder, images.shape[1])(inputs)
    assert_close(got, expected)
    mix = torch.randn_like(expected)
    pairs = (gradients(encoder, (x * mix).sum()) for x in (got, expected))
    for pair in zip(*pairs, strict=True):
        assert_close(*pair, share=1e-2)  # rounding can flip a ReLU that is almost at zero


@pytest.mark.parametrize("seed", range(30, 60))
@torch.inference_mode()
def test_steps_get_the_plain_features_also_after_new_weights(seed):
    encoder, images = random_case(seed)
    encode, inputs = StepEncoder(encoder), {"observation": images[0].clone()}
    for _ in range(2):
        for image in (*images, images[-1]):
            inputs["observation"].copy_(image)  # as an environment does: in place
            assert_close(encode(inputs), encoder(inputs))
        for array in encoder.state_dict().values():
            if array.is_floating_point():
                array *= 1 + 0.1 * torch.rand_like(array)
        encode.forget()


@pytest.mark.parametrize("busy", [0.0, 1.0])
def test_each_byte_of_a_cell_counts_whichever_way_is_taken(busy, monkeypatch):
    monkeypatch.setattr(changed_pixels, "_BUSY", busy)
    encoder = encoder_for((36, 36, 4), network="nature")
    images = torch.zeros(65, 36, 36, 4, dtype=torch.uint8)
    for t, (y, x, channel) in enumerate(np.ndindex(4, 4, 4), 1):
        images[t:, 16 + y, 12 + x, channel] = 255
    expected = encoder({"observation": images})
    assert_close(UnrollEncoder(encoder, 1)({"observation": images}), expected)
    encode = StepEncoder(encoder)
    with torch.no_grad():
        assert_close(torch.cat([encode({"observation": x[None]}) for x in images]), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"game_name": "pong"},
        {"game_name": "breakout", "network": "nature", "lstm": True},
        {"game_name": "enduro", "stack_images": 1},
        {"game_name": "pong,breakout"},
    ],
)
def test_on_real_games_the_actor_and_the_loss_agree_with_the_plain_network(settings):
    parts = Parts(envs_per_actor=2, batch_size=2, length=8, replay_ratio=0, **settings)
    for _ in range(4):
        parts.learner.add(parts.chunk())
        parts.learner.update(0)
    network, config, batch = parts.network, parts.settings.agent, parts.chunk().arrays
    plain = impala_loss(network, batch, config)
    assert plain.log_rhos.abs().max() < 1e-5
    with network.encoder.using(UnrollEncoder(network.encoder, 2)):
        fast = impala_loss(network, batch, config)
    for pair in zip(gradients(network, fast.total), gradients(network, plain.total), strict=True):
        assert_close(*pair, share=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("skip", [True, False])
def test_by_default_most_of_breakout_is_skipped(skip, monkeypatch):
    counts, on_rows = [], GridLayer.on_rows

    def counting(layer, table, rows, weight):
        outputs = on_rows(layer, table, rows, weight)
        counts.append(len(outputs))
        return outputs

    monkeypatch.setattr(GridLayer, "on_rows", counting)
    parts = Parts(game_name="breakout", **({} if skip else {"skip_unchanged": False}))
    everything = 17 * 8 * (20 * 20 + 9 * 9)
    chunk = parts.chunk()
    acting = sum(counts)
    parts.learner.add(chunk)
    parts.learner.update(0)
    for computed in (acting, sum(counts) - acting):
        assert 0 < computed < everything / 4 if skip else computed == 0


@pytest.mark.parametrize(
    "case",
    [
        {"shape": (84, 84, 3)},
        {"shape": (84, 84)},
        {"shape": (42, 84, 4)},
        {"shape": (32, 32, 4)},
        {"shape": (160, 160, 4)},
        {"shape": (4, 84, 4), "channels_first": True},
        {"shape": (84, 84, 4), "dtype": "float32"},
        *({"shape": (84, 84, 4), "network": name} for name in ("resnet", "elu", "mlp")),
    ],
)
def test_other_images_and_torsos_are_left_to_the_plain_encoder(case):
    assert not suits(encoder_for(**case))
