"""Gradient descent on a network, as every learner with a loss does it."""

import math
from typing import Any

import torch
from torch import Tensor

from impala.core.console import log
from impala.core.devices import LateReads
from impala.core.errors import InputError, NonFiniteError
from impala.networks.policy_network import PolicyNetwork
from impala.networks.torsos import SmoothConv2d
from impala.optim.optimizers import Adam, Muon, Optimizer, RMSProp
from impala.optim.own import OwnOptimizer

OPTIMIZERS = ("muon", "adam", "rmsprop")


class OptimizerStep:
    """Backpropagates a loss, clips the gradient and moves the network's weights.

    `name` is one of `OPTIMIZERS`, or names a `torch.optim.Optimizer`, which gets `kwargs`.
    `epsilon` is Adam's or RMSProp's; `decay` and `momentum` are RMSProp's.
    """

    def __init__(
        self,
        network: PolicyNetwork,
        name: str,
        epsilon: float = 1e-8,
        decay: float = 0.99,
        momentum: float = 0,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._name, self._epsilon = str(name), epsilon
        self._weights: list[Tensor] = list(network.parameters())
        self._smoothed = [x for x in network.modules() if isinstance(x, SmoothConv2d)]
        self._reads: LateReads[tuple[list[str], float, int]] = LateReads()
        self._optimizers: list[Optimizer | OwnOptimizer]
        if name == "rmsprop":
            self._optimizers = [RMSProp(self._weights[:], decay, momentum, epsilon)]
        elif name == "adam":
            self._optimizers = [Adam(self._weights[:], epsilon)]
        elif name == "muon":  # it takes the encoder's matrices, and Adam the rest
            matrices = {weight: None for weight in network.encoder.parameters() if weight.dim() > 1}
            others = [weight for weight in self._weights if weight not in matrices]
            self._optimizers = [Muon(list(matrices)), Adam(others, epsilon)]
        else:  # the rate is set before each step
            self._optimizers = [OwnOptimizer(name, self._weights[:], 1e-3, kwargs or {})]
        self._extra: list[Optimizer] = []

    def add_weights(self, weights: list[Tensor]) -> Optimizer:
        """Also train these, with Adam. The caller saves the state of the optimiser it gets."""
        self._weights += weights
        self._extra.append(Adam(weights, self._epsilon))
        return self._extra[-1]

    def descend(self, loss: Tensor, lr: float | Tensor | None, max_norm: float) -> Tensor:
        """Take one step, unless `lr` is None, and return the gradient's norm before clipping."""
        for weight in self._weights:
            weight.grad = None
        loss.backward()
        for layer in self._smoothed:
            if lr is not None and layer.weight.grad is not None:
                layer.smooth(layer.weight.grad)
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if max_norm:
            torch._foreach_div_(gradients, (norm / max_norm).clamp(min=1))
        if lr is not None:
            for optimizer in (*self._optimizers, *self._extra):
                optimizer.step(lr, clipped=0 < max_norm <= 1e6)
        return norm

    def step(
        self, loss: Tensor, metrics: dict[str, Tensor], lr: float, max_norm: float, update: int
    ) -> dict[str, float]:
        """Take one step, and return scalar `metrics` as numbers, with `grad_norm` and `lr`.

        A GPU is not waited for, so there the numbers are those of an earlier step, or none.
        """
        metrics = metrics | {"grad_norm": self.descend(loss, lr or None, max_norm)}
        self._reads.start(torch.stack(list(metrics.values())), (list(metrics), lr, update))
        numbers = {}
        for values, (names, rate, number) in self._reads.finished():
            numbers = dict(zip(names, values.tolist(), strict=True)) | {"lr": rate}
            require_finite(numbers, number)
        return numbers

    def state_dict(self) -> dict[str, Any]:
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"optimizer_name": self._name, "optimizer": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["optimizer_name"] != self._name:
            log.info(f"The optimiser is now {self._name}, so its moments start afresh.")
            return
        for optimizer, saved in zip(self._optimizers, state["optimizer"], strict=True):
            optimizer.load_state_dict(saved)


def check_optimizer_kwargs(name: str, kwargs: dict[str, Any]) -> None:
    if kwargs and name in OPTIMIZERS:
        raise InputError(f"--optimizer_kwargs applies only to a module:Class, not to {name}")


def require_finite(metrics: dict[str, float], update: int) -> None:
    """End the run if an update has gone wrong. Its weights are then neither published nor saved."""
    for name, number in metrics.items():
        if not math.isfinite(number):
            raise NonFiniteError(
                f"non-finite loss in update {update + 1}: {name} is {number}; "
                "try a lower --lr, or check the scale of the rewards"
            )


def activation_bytes(network: PolicyNetwork) -> int:
    """The memory that the backward pass keeps for one step."""
    kept: list[int] = []

    def count(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] == (3,):  # the probe's batch size tells activations from weights
            kept.append(tensor.nbytes // 3)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        network.step(network.blank_inputs(3), network.initial_state(3))
    return sum(kept)
