"""Muon, Adam, and RMSProp as the IMPALA paper's TensorFlow code has it.

Each moves all its tensors in a few operations and reads nothing back, so a CUDA graph can hold its
step. They do not build on `torch.optim`, whose first use imports the compiler and takes seconds.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from impala.core.arrays import copy_arrays

_BLOCK_ROWS = 64
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024
_GRAM_EPSILON = 1e-17  # the step of a block fades out as its gradient falls below about 1e-8
_LARGEST_GRADIENT = 1e18  # float32 can hold its square


def orthogonalise(matrix: Tensor, iterations: int = 4) -> Tensor:
    """Push the singular values of each block of rows towards 1, keeping their directions."""
    matrices = [matrix.clone(memory_format=torch.contiguous_format)]
    _scale_down(matrices)
    return _orthogonalise_all(matrices, 1.0, iterations)[0]


def _scale_down(matrices: list[Tensor]) -> None:
    """Large entries would overflow a Gram matrix, and the result does not depend on the scale."""
    for x in matrices:
        x /= x.abs().max().clamp(min=1)


def _orthogonalise_all(
    matrices: list[Tensor], scale: float | Tensor, iterations: int = 4
) -> list[Tensor]:
    """`orthogonalise` for several matrices, times `scale`.

    Iterating on the small Gram matrix of 64 rows at a time, in float32, is what makes Muon
    affordable on a CPU; `torch.optim.Muon` iterates on the whole matrix in bfloat16.
    """
    sides = [_BLOCK_ROWS if len(x) % _BLOCK_ROWS == 0 else len(x) for x in matrices]
    if len(matrices) > 1 and max(sides) > _BLOCK_ROWS:  # too large to pad the others to
        return [_orthogonalise_all([x], scale, iterations)[0] for x in matrices]
    blocks = [x.view(-1, side, x.shape[1]) for x, side in zip(matrices, sides, strict=True)]
    counts, side = [len(x) for x in blocks], max(sides)

    def corners(batch: Tensor) -> list[Tensor]:
        parts = zip(batch.split(counts), blocks, strict=True)
        return [part[:, : x.shape[1], : x.shape[1]] for part, x in parts]

    gram = blocks[0].new_zeros(sum(counts), side, side)  # padded, to iterate on all at once
    for corner, x in zip(corners(gram), blocks, strict=True):
        corner.baddbmm_(x, x.mT)
    norm = torch.linalg.matrix_norm(gram, keepdim=True) + _GRAM_EPSILON
    gram /= norm
    a, b, c = _NEWTON_SCHULZ
    product = None
    for iteration in range(iterations):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        if iteration < iterations - 1:
            gram = factor @ gram @ factor
    factors = corners(product * (norm.rsqrt() * scale))
    return [(factor @ x).flatten(0, 1) for factor, x in zip(factors, blocks, strict=True)]


class Optimizer(ABC):
    """Moves weights along their gradients. `moments` holds named tensors for each weight."""

    def __init__(self, weights: list[Tensor], first_values: dict[str, float]) -> None:
        self.weights, self._names = weights, list(first_values)
        self.count = torch.zeros((), device=weights[0].device if weights else None)
        self.moments = [
            {name: torch.full_like(weight, value) for name, value in first_values.items()}
            for weight in weights
        ]

    @torch.no_grad()
    def step(self, lr: float | Tensor, clipped: bool = False) -> None:
        """Take one step, which may overwrite the gradients.

        If they are known to be `clipped` to a modest size, it need not guard against overflow.
        """
        self._may_overflow = not clipped
        self.count += 1
        rows = [
            (weight, weight.grad, *moments.values())
            for weight, moments in zip(self.weights, self.moments, strict=True)
            if weight.grad is not None
        ]
        if rows:
            weights, gradients, *columns = map(list, zip(*rows, strict=True))
            self._move(weights, gradients, lr, **dict(zip(self._names, columns, strict=True)))

    def state_dict(self) -> dict[str, Any]:
        return {"count": int(self.count), "moments": self.moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count.fill_(state["count"])
        for moments, saved in zip(self.moments, state["moments"], strict=True):
            copy_arrays(moments, saved)

    @abstractmethod
    def _move(
        self, weights: list[Tensor], gradients: list[Tensor], lr: Any, **moments: list[Tensor]
    ) -> None: ...

    def _keep_squares_finite(self, gradients: list[Tensor]) -> None:
        if self._may_overflow:
            torch._foreach_clamp_min_(gradients, -_LARGEST_GRADIENT)
            torch._foreach_clamp_max_(gradients, _LARGEST_GRADIENT)


class Muon(Optimizer):
    """Orthogonalised Nesterov momentum, for matrices and convolutions.

    They move `GAIN` times as fast as `lr` says, so that one rate also suits the Adam beside it.
    """

    GAIN = 20.0
    MOMENTUM = 0.9
    WEIGHT_DECAY = 0.01  # steps of a fixed size would otherwise grow the weights without bound

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__(weights, {"momentum": 0})

    def _move(
        self, weights: list[Tensor], gradients: list[Tensor], lr: Any, **moments: list[Tensor]
    ) -> None:
        torch._foreach_lerp_(moments["momentum"], gradients, 1 - self.MOMENTUM)
        torch._foreach_lerp_(gradients, moments["momentum"], self.MOMENTUM)
        # Convolutions are channels_last, so these views are contiguous.
        weights, gradients = (
            [x.permute(0, 2, 3, 1) if x.dim() == 4 else x for x in tensors]
            for tensors in (weights, gradients)
        )
        if self._may_overflow:
            _scale_down(gradients)
        directions = _orthogonalise_all([x.flatten(1).contiguous() for x in gradients], lr)
        torch._foreach_mul_(weights, 1 - lr * (self.GAIN * self.WEIGHT_DECAY))
        steps = [x.view(weight.shape) for x, weight in zip(directions, weights, strict=True)]
        torch._foreach_sub_(weights, steps, alpha=self.GAIN)


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015), through PyTorch's fused kernel."""

    EPSILON = 1e-4  # for a summed loss

    def __init__(self, weights: list[Tensor], epsilon: float = EPSILON) -> None:
        super().__init__(weights, {"mean": 0, "square": 0})
        self._epsilon = epsilon

    def _move(
        self, weights: list[Tensor], gradients: list[Tensor], lr: Any, **moments: list[Tensor]
    ) -> None:
        self._keep_squares_finite(gradients)
        torch._fused_adam_(
            weights, gradients, moments["mean"], moments["square"], [], [self.count] * len(weights),
            lr=lr, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=self._epsilon,
            amsgrad=False, maximize=False,
        )  # fmt: skip


class RMSProp(Optimizer):
    """TensorFlow's RMSProp, which divides by √(v + ε) and starts v at 1.

    PyTorch's divides by √v + ε and starts v at 0.
    """

    def __init__(
        self, weights: list[Tensor], decay: float, momentum: float, epsilon: float
    ) -> None:
        super().__init__(weights, {"square": 1, "velocity": 0})
        self._decay, self._momentum, self._epsilon = decay, momentum, epsilon

    def _move(
        self, weights: list[Tensor], gradients: list[Tensor], lr: Any, **moments: list[Tensor]
    ) -> None:
        squares, velocities = moments["square"], moments["velocity"]
        self._keep_squares_finite(gradients)
        torch._foreach_mul_(squares, self._decay)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - self._decay)
        roots = torch._foreach_add(squares, self._epsilon)
        torch._foreach_sqrt_(roots)
        torch._foreach_mul_(velocities, self._momentum)
        torch._foreach_addcdiv_(velocities, torch._foreach_mul(gradients, lr), roots)
        torch._foreach_sub_(weights, velocities)


def lr_factor(
    schedule: str, step: int, total_steps: int, decay_steps: int, floor: float = 0.25
) -> float:
    """What a schedule multiplies the learning rate by at `step`."""
    if schedule == "linear":
        return max(0.0, 1 - step / total_steps)
    if schedule == "inverse_sqrt":
        age = 1 + step / decay_steps
        return max(floor, min(1 / math.sqrt(age), 4 / age))  # the two meet at a quarter
    return 1.0
