"""Muon, and RMSProp as the IMPALA paper's TensorFlow code has it."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

_BLOCK_ROWS = 64
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024


def orthogonalise(matrix: Tensor, iterations: int = 4) -> Tensor:
    """Push the singular values of each block of rows towards 1, keeping their directions.

    Iterating on the small Gram matrix of 64 rows at a time, in float32, is what makes Muon
    affordable on a CPU; `torch.optim.Muon` iterates on the whole matrix in bfloat16.
    """
    rows, columns = matrix.shape
    x = matrix.reshape(-1, _BLOCK_ROWS if rows % _BLOCK_ROWS == 0 else rows, columns)
    gram = x @ x.mT
    norm = torch.linalg.matrix_norm(gram, keepdim=True) + 1e-30
    gram /= norm
    a, b, c = _NEWTON_SCHULZ
    product = None
    for iteration in range(iterations):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        if iteration < iterations - 1:
            gram = factor @ gram @ factor
    result: Tensor = (product / norm.sqrt()) @ x
    return result.view(rows, columns)


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum for `matrices`, and Adam for the `others`.

    A matrix moves `MATRIX_GAIN` times as fast as `lr` says, so that one rate suits both.
    """

    MATRIX_GAIN = 20.0
    MOMENTUM = 0.9

    def __init__(self, matrices: list[Tensor], others: list[Tensor], lr: float) -> None:
        super().__init__([{"params": matrices}, {"params": others}], {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        matrices, others = self.param_groups
        for weight in _with_gradients(matrices):
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            state["momentum"].lerp_(weight.grad, 1 - self.MOMENTUM)
            direction = weight.grad.lerp_(state["momentum"], self.MOMENTUM)  # Nesterov's
            if weight.dim() == 4:  # channels_last, so these views are contiguous
                weight, direction = weight.permute(0, 2, 3, 1), direction.permute(0, 2, 3, 1)
            change = orthogonalise(direction.flatten(1)).view(direction.shape)
            weight.add_(change, alpha=-matrices["lr"] * self.MATRIX_GAIN)

        weights = _with_gradients(others)
        for weight in weights:
            if not self.state[weight]:
                self.state[weight] = {
                    "mean": torch.zeros_like(weight),
                    "square": torch.zeros_like(weight),
                    "step": torch.zeros((), device=weight.device),
                }
        means, squares, steps = (
            [self.state[weight][key] for weight in weights] for key in ("mean", "square", "step")
        )
        adam(
            weights, [weight.grad for weight in weights], means, squares, [], steps,
            fused=True, amsgrad=False, beta1=0.9, beta2=0.999, lr=others["lr"],
            weight_decay=0.0, eps=1e-4, maximize=False,
        )  # fmt: skip


class RMSProp(torch.optim.Optimizer):
    """Divides by √(v + ε) and starts v at 1. PyTorch's divides by √v + ε and starts at 0."""

    def __init__(
        self, weights: Iterable[Tensor], lr: float, decay: float, momentum: float, epsilon: float
    ) -> None:
        super().__init__(weights, {"lr": lr, "decay": decay, "momentum": momentum, "eps": epsilon})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in _with_gradients(group):
            state = self.state[weight]
            if not state:
                state.update(square=torch.ones_like(weight), velocity=torch.zeros_like(weight))
            square, velocity = state["square"], state["velocity"]
            square.mul_(group["decay"]).addcmul_(weight.grad, weight.grad, value=1 - group["decay"])
            root = (square + group["eps"]).sqrt_()
            weight -= velocity.mul_(group["momentum"]).addcdiv_(
                weight.grad, root, value=group["lr"]
            )


def _with_gradients(group: dict[str, Any]) -> list[Any]:
    return [weight for weight in group["params"] if weight.grad is not None]


def lr_factor(schedule: str, step: int, total_steps: int, decay_steps: int) -> float:
    if schedule == "linear":
        return max(0.0, 1 - step / total_steps)
    if schedule == "inverse_sqrt":
        return 1 / math.sqrt(1 + step / decay_steps)
    return 1.0
