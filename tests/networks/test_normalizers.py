"""Running statistics at every scale, with outliers, and for several tasks."""

import pytest
import torch

from helpers import Parts
from impala.networks.changed_pixels import StepEncoder, UnrollEncoder
from impala.networks.normalizers import (
    Normalizer,
    PixelNormalizer,
    SubtractMean,
    TaskPixelNormalizer,
    ValueHead,
)

SCALES = [0.0, *(10.0**power for power in range(-42, 31, 3))]
TASK = torch.tensor([[0, 1, 1, 0]])


def is_finite(module):
    return all(x.isfinite().all() for x in module.state_dict().values())


@pytest.mark.parametrize(
    "build",
    [Normalizer, lambda s: PixelNormalizer(s, 1.0), lambda s: TaskPixelNormalizer(s, 1.0, 2)],
)
def test_inputs_are_finite_at_every_scale(build):
    torch.manual_seed(0)
    for scale in SCALES:
        normalizer = build((3, 3))
        for size in (scale, 1.0, scale, 0.0):
            x = size * (3 + torch.randn(5, 4, 3, 3))
            normalizer.update(x, TASK)
            assert is_finite(normalizer) and normalizer(x[0]).abs().max() <= 15, scale


def test_values_and_features_are_finite_at_every_scale():
    torch.manual_seed(0)
    for scale in SCALES:
        head, centre = ValueHead(3, tasks=2), SubtractMean(3)
        for size in (scale, 1.0, scale, 0.0):
            head.update(size * torch.randn(5, 4), TASK)
            centre(size * torch.randn(5, 3))
            centre.update()
            assert is_finite(head) and is_finite(centre), scale
            assert head(torch.randn(5, 4, 3), TASK).isfinite().all(), scale


@pytest.mark.parametrize("when", [0, 20])
def test_one_wild_observation_does_not_mute_its_input(when):
    torch.manual_seed(0)
    normalizer = Normalizer((2,))
    for update in range(200):
        x = torch.randn(17, 8, 2)
        x[3, 0, 0] += 1e20 * (update == when)
        normalizer.update(x)
    assert 0.3 < normalizer.gain[0] < 1 and normalizer.gain[1] == pytest.approx(1, abs=0.03)


def test_an_input_that_grows_a_millionfold_is_followed():
    torch.manual_seed(0)
    normalizer = Normalizer((1,))
    for update in range(200):
        x = torch.zeros(17, 8, 1)
        x[0] = 1e6 * (update >= 20)
        normalizer.update(x)
    assert normalizer(x[0]).mean() == pytest.approx(4.2, abs=0.4)


@pytest.mark.parametrize("tasks", [3, 57])  # fewer and more than a batch has images
def test_each_task_gets_the_pixel_statistics_that_it_would_have_alone(tasks):
    torch.manual_seed(0)
    shape, backgrounds = (6, 6, 2), torch.tensor([20, 200, 200, 20]).view(4, 1, 1, 1)
    together = TaskPixelNormalizer(shape, 255.0, tasks)
    alone = [PixelNormalizer(shape, 255.0) for _ in range(2)]
    for _ in range(10):
        x = (backgrounds + 50 * (torch.rand(5, 4, *shape) < 0.05)).to(torch.uint8)
        together.update(x, TASK)
        for task, normalizer in enumerate(alone):
            normalizer.update(x[:, TASK[0] == task])
    expected = torch.stack([alone[task](image) for task, image in zip(TASK[0], x[0], strict=True)])
    torch.testing.assert_close(together(x[0]), expected, atol=1e-3, rtol=1e-3)


def test_a_kept_background_tells_the_tasks_apart_and_leaves_the_rest_as_it_was():
    torch.manual_seed(0)
    shape, backgrounds = (6, 6, 2), torch.tensor([20, 200, 200, 20]).view(4, 1, 1, 1)
    without, kept = (TaskPixelNormalizer(shape, 255.0, 2, keep) for keep in (False, True))
    for _ in range(10):
        x = (backgrounds + 3 * (torch.rand(5, 4, *shape) < 0.3)).to(torch.uint8)
        without.update(x, TASK)
        kept.update(x, TASK)
    expected = (2 * (backgrounds - 110) / 255).expand(4, *shape)
    torch.testing.assert_close(kept(x[0]) - without(x[0]), expected, atol=0.01, rtol=0)


def test_popart_keeps_every_value_and_follows_each_tasks_own_scale():
    torch.manual_seed(0)
    head, features = ValueHead(3, tasks=3), torch.randn(5, 4, 3)
    before = head(features, TASK)
    for _ in range(50):
        head.update(torch.randn(100, 4) * torch.tensor([1.0, 30.0])[TASK], TASK)
    torch.testing.assert_close(head(features, TASK), before, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(head.spread, torch.tensor([1.0, 30.0, 1.0]), atol=0, rtol=0.05)


@pytest.mark.slow
def test_skipping_agrees_with_the_plain_encoder_on_several_games():
    parts = Parts(game_name="pong,boxing", envs_per_actor=4, batch_size=4, length=6)
    parts.learner.add(parts.chunk())
    parts.learner.update(0)
    encoder, arrays = parts.network.encoder, parts.chunk().arrays
    images = arrays["observation"]
    assert (encoder.normalizers[0].nearest(images[-1]) == arrays["task"][0]).all()
    images[3:] = images[3:].roll(1, 1)  # the games change places in the middle
    inputs, encode = {"observation": images.flatten(0, 1)}, StepEncoder(encoder)
    with torch.no_grad():
        steps = torch.cat([encode({"observation": x}) for x in images])
        for features in (steps, UnrollEncoder(encoder, 4)(inputs)):
            torch.testing.assert_close(features, encoder(inputs), atol=1e-3, rtol=1e-3)
