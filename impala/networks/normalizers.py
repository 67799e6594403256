"""Running statistics. They are buffers, so they travel with the weights and the checkpoint.

They move only in `update`, never in `forward`: actor and learner compute the same function.
"""

import torch
from torch import Tensor, nn

_CLIP = 15.0
_BACKGROUND_GAIN = 2.0  # what a difference from black to white comes out as
_VALUE_WINDOW = 100  # batches
_INPUT_WINDOW = 1000  # batches; the statistics follow a game into its later screens
_OUTLIER = 100.0  # times an input's usual size
_LARGEST_INPUT = 1e16  # float32 can hold the sum of a million such squares


def standardise(x: Tensor, mean: Tensor, gain: Tensor) -> Tensor:
    """(x - mean) * gain, clipped, computed in place."""
    return x.sub_(mean).mul_(gain).clamp_(-_CLIP, _CLIP)


def centre_with_background(mean: Tensor, gain: Tensor, scale: float) -> Tensor:
    """What to subtract from each task's images, so that its own background does not become 0."""
    return torch.addcdiv(mean, mean.mean(0) - mean, gain, value=_BACKGROUND_GAIN / scale)


class Normalizer(nn.Module):
    """Standardises inputs by their running mean and variance, and clips the result."""

    mean: Tensor
    variance: Tensor
    gain: Tensor
    updates: Tensor

    def __init__(self, shape: tuple[int, ...], sets: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(sets + shape))
        self.register_buffer("variance", torch.zeros(sets + shape))
        self.register_buffer("gain", torch.ones(sets + shape))
        self.register_buffer("updates", torch.zeros(sets, dtype=torch.int64))

    def centre(self) -> Tensor:
        """The input that comes out as 0."""
        return self.mean

    def forward(self, x: Tensor) -> Tensor:
        return standardise(x.to(torch.float32, copy=True), self.mean, self.gain)

    def update(self, x: Tensor, task: Tensor | None = None) -> None:
        """Learn from observations [T, B, ...]. All tasks share the statistics."""
        self._update_moments(self._without_outliers(x.flatten(0, 1).float()))
        torch.reciprocal(self.variance.sqrt() + 1e-4, out=self.gain)

    def _without_outliers(self, x: Tensor) -> Tensor:
        """One wild value would inflate the variance, and so mute its input, for a whole run."""
        typical = x.abs().log1p_().mean(0).exp_() + self.mean.abs() + self.variance.sqrt()
        limit = typical.mul_(_OUTLIER).clamp_(max=_LARGEST_INPUT)
        return x.clamp(-limit, limit)

    def _update_moments(self, x: Tensor) -> Tensor:
        """Move the mean and the variance towards those of `x`, and return by how much."""
        self.updates += 1
        rate = self.updates.clamp(max=_INPUT_WINDOW).reciprocal()
        mean = self.mean.lerp(x.mean(0), rate)
        self.variance.lerp_((x - self.mean).mul_(x - mean).mean(0).clamp_(min=0), rate)
        self.mean.copy_(mean)
        return rate


class PixelNormalizer(Normalizer):
    """Amplifies pixels that are lit rarely and briefly, such as those on a ball's path.

    1 / std alone would also amplify what is rare but stays, so a score's new digit would swamp
    the network. The gain therefore shrinks with how little a pixel changes from step to step.
    """

    flicker: Tensor  # half the mean squared change in a step: the variance, if nothing lasts

    _IMAGES = 8  # from each of two moments of a batch; neighbouring images are alike

    def __init__(self, shape: tuple[int, ...], scale: float, sets: tuple[int, ...] = ()) -> None:
        super().__init__(shape, sets)
        self._floor, self._least_gain = (scale / 255) ** 2, 4 / scale
        self.register_buffer("flicker", torch.zeros(sets + shape))
        self.gain.fill_(self._least_gain)

    def update(self, x: Tensor, task: Tensor | None = None) -> None:
        now, before = self._samples(x)
        rate = self._update_moments(now)
        self.flicker.lerp_(before.sub_(now).square_().mean(0).mul_(0.5), rate)
        torch.clamp(self._gain(self.variance, self.flicker), min=self._least_gain, out=self.gain)

    def _samples(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Images [2 B, ...] from the middle and the end of a batch, and those a step before."""
        times = [t - lag for lag in (0, 1) for t in (len(x) // 2, len(x) - 1)]
        images = torch.cat([x[t, : self._IMAGES] for t in times]).float()
        if x.is_floating_point():
            images.clamp_(-_LARGEST_INPUT, _LARGEST_INPUT)
        now, before = images.chunk(2)
        return now, before

    def _gain(self, variance: Tensor, flicker: Tensor) -> Tensor:
        # A change that was sampled only as it ended has no variance to go with it.
        return flicker.sqrt() / (variance.maximum(flicker) + self._floor)


class TaskPixelNormalizer(PixelNormalizer):
    """Pixel statistics for each of several tasks. An image gets those whose mean is nearest.

    Pooled statistics would be ruled by the differences between the games' backgrounds, and
    amplify nothing. The choice needs only the image, so the policy is not told its task.

    That makes every task's background 0, and the games hard to tell apart. With `keep_background`,
    a background comes out as its difference from the mean of all, at a low gain.
    """

    _IMAGES = 64  # so that every task of a batch is seen
    _STRIDE = 29  # between the values that are compared

    def __init__(
        self, shape: tuple[int, ...], scale: float, tasks: int, keep_background: bool = False
    ) -> None:
        super().__init__(shape, scale, (tasks,))
        self._scale, self._keep_background = scale, keep_background

    def centre(self) -> Tensor:
        if not self._keep_background:
            return self.mean
        return centre_with_background(self.mean, self.gain, self._scale)

    def nearest(self, x: Tensor) -> Tensor:
        """The index of the statistics for each image of a batch."""
        stride = self._STRIDE if self.mean[0].numel() > self._STRIDE**2 else 1
        images, means = (y.flatten(1)[:, ::stride].float() for y in (x, self.mean))
        return (images.unsqueeze(1) - means).abs().sum(-1).argmin(1)

    def forward(self, x: Tensor) -> Tensor:
        index = self.nearest(x)
        centre, gain = self.centre().index_select(0, index), self.gain.index_select(0, index)
        return standardise(x.to(torch.float32, copy=True), centre, gain)

    def update(self, x: Tensor, task: Tensor | None = None) -> None:
        assert task is not None
        now, before = self._samples(x)
        index = task.flatten()[: self._IMAGES].repeat(2)
        # The shapes must not depend on the data, for CUDA graphs. So there is a row for each task
        # or, if that is fewer, for each image; rows of one task then write the same.
        tasks = len(self.mean)
        rows = index if len(index) < tasks else torch.arange(tasks, device=index.device)
        members = rows.unsqueeze(1) == index
        seen, shares = members.any(1), members / members.sum(1, keepdim=True).clamp(min=1)

        def task_mean(values: Tensor) -> Tensor:
            return (shares @ values.flatten(1)).view(-1, *values.shape[1:])

        self.updates[rows] += seen
        rate = (seen / self.updates[rows].clamp(1, _INPUT_WINDOW)).view(-1, *[1] * (now.dim() - 1))
        from_old_mean = now - self.mean.index_select(0, index)
        self.mean[rows] = self.mean[rows].lerp_(task_mean(now), rate)
        spread = task_mean(from_old_mean.mul_(now - self.mean.index_select(0, index))).clamp_(min=0)
        variance = self.variance[rows].lerp_(spread, rate)
        flicker = self.flicker[rows].lerp_(task_mean(before.sub_(now).square_()).mul_(0.5), rate)
        self.variance[rows], self.flicker[rows] = variance, flicker
        self.gain[rows] = self._gain(variance, flicker).clamp_(min=self._least_gain)


class SubtractMean(nn.Module):
    """Subtracts the features' running mean, which would otherwise dominate the next gradient."""

    mean: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self._seen: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            self._seen = x.detach().mean(0, dtype=torch.float32)
        return x - self.mean

    def update(self) -> None:
        if self._seen is not None:
            self.mean.lerp_(self._seen, 0.02)


class ValueHead(nn.Module):
    """A linear value in units of the returns' running spread (PopArt; van Hasselt et al. 2016).

    With several tasks, each has its own output and statistics (Hessel et al. 2019). `task` then
    has the task's index for each column of the batch.
    """

    mean: Tensor
    spread: Tensor
    updates: Tensor

    def __init__(self, features: int, tasks: int = 1) -> None:
        super().__init__()
        self.linear, shape = nn.Linear(features, tasks), (tasks,) * (tasks > 1)
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("spread", torch.ones(shape))
        self.register_buffer("updates", torch.zeros(shape, dtype=torch.int64))

    def forward(self, x: Tensor, task: Tensor | None = None) -> Tensor:
        values = torch.addcmul(self.mean, self.linear(x).float(), self.spread)
        if task is None:
            return values.squeeze(-1)
        return values.gather(-1, task.expand(x.shape[:-1]).unsqueeze(-1)).squeeze(-1)

    def spread_of(self, task: Tensor | None) -> Tensor:
        return self.spread if task is None else self.spread[task]

    @torch.no_grad()
    def update(self, targets: Tensor, task: Tensor | None = None) -> None:
        """Follow the scale of targets [T, B], and change the weights so that no value changes."""
        targets = targets.reshape(-1, targets.shape[-1], 1)
        wide = torch.float32 if targets.is_mps else torch.float64  # squares overflow float32
        targets = targets.to(wide)
        tasks = torch.arange(self.mean.numel(), device=targets.device)
        members = (torch.zeros_like(targets[0]) if task is None else task.view(-1, 1)) == tasks
        shares = members / (members.sum(0).clamp(min=1) * len(targets)).to(wide)
        present = members.any(0).view_as(self.updates)
        self.updates += present

        def average(x: Tensor) -> Tensor:
            return (x * shares).sum((0, 1)).view_as(self.mean)

        rate = (1 / self.updates.clamp(1, _VALUE_WINDOW).to(wide)) * present
        old_mean, old_spread = self.mean.to(wide), self.spread.to(wide)
        mean = old_mean.lerp(average(targets), rate)
        variance = old_spread.square().lerp(average((targets - mean).square()), rate)
        spread = variance.sqrt().clamp(min=1e-2)
        self.linear.weight *= (old_spread / spread).view(-1, 1)
        self.linear.bias.copy_((self.linear.bias * old_spread + old_mean - mean) / spread)
        self.mean.copy_(mean)
        self.spread.copy_(spread)
