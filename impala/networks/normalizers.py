"""Running statistics. They are buffers, so they travel with the weights and the checkpoint.

They move only in `update`, never in `forward`: actor and learner compute the same function.
"""

import torch
from torch import Tensor, nn

_CLIP = 15.0
_SLOWEST_RATE = 1e-3  # statistics keep following a game into its later screens


class Normalizer(nn.Module):
    """(x - mean) / (std + floor), clipped. The floor keeps a nearly constant input quiet."""

    mean: Tensor
    variance: Tensor
    gain: Tensor
    updates: Tensor

    def __init__(self, shape: tuple[int, ...], floor: float, first_gain: float) -> None:
        super().__init__()
        self.floor = floor
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.zeros(shape))
        self.register_buffer("gain", torch.full(shape, float(first_gain)))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(torch.float32, copy=True)
        return x.sub_(self.mean).mul_(self.gain).clamp_(-_CLIP, _CLIP)

    def update(self, x: Tensor) -> None:
        self.updates += 1
        rate = (1 / self.updates).clamp(min=_SLOWEST_RATE)
        offsets = x.float() - self.mean
        shift = offsets.mean(0)
        spread = offsets.sub_(shift).square_().mean(0)
        self.variance.lerp_(spread + (1 - rate) * shift.square(), rate)
        self.mean += rate * shift
        torch.reciprocal(self.variance.sqrt() + self.floor, out=self.gain)


class Centre(nn.Module):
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
    """A linear value in units of the returns' running spread (PopArt; van Hasselt et al. 2016)."""

    mean: Tensor
    spread: Tensor
    updates: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, 1)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        value: Tensor = self.linear(x).squeeze(-1).float() * self.spread + self.mean
        return value

    @torch.no_grad()
    def update(self, targets: Tensor) -> None:
        """Follow the targets' scale, and change the weights so that no value changes."""
        self.updates += 1
        rate = (1 / self.updates).clamp(min=10 * _SLOWEST_RATE)
        mean = self.mean.lerp(targets.mean(), rate)
        variance = self.spread.square().lerp((targets - mean).square().mean(), rate)
        spread = variance.sqrt().clamp(min=1e-2)
        self.linear.weight *= self.spread / spread
        self.linear.bias.copy_((self.linear.bias * self.spread + self.mean - mean) / spread)
        self.mean.copy_(mean)
        self.spread.copy_(spread)
