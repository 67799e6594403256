"""Perturbed copies of a network, rebuilt anywhere from the indices of their noise."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from impala.core.arrays import Arrays
from impala.networks.evolved import EvolvedNetwork, VirtualBatchNorm, moments

Forward = Callable[[Arrays], Tensor]  # one observation for each member, to its logits


def noise(index: int, size: int) -> Tensor:
    """The noise vector with this index. RandomState draws the same in every NumPy release."""
    draws = np.random.RandomState([index >> 32, index % 2**32]).standard_normal(size)
    return torch.from_numpy(draws.astype(np.float32))


def flatten(weights: list[Tensor]) -> Tensor:
    return torch.cat([weight.flatten() for weight in weights])


def _unflatten(flat: Tensor, weights: list[Tensor]) -> list[Tensor]:
    parts = flat.split([weight.numel() for weight in weights], -1)
    return [part.unflatten(-1, weight.shape) for part, weight in zip(parts, weights, strict=True)]


def assign(network: EvolvedNetwork, flat: Tensor) -> None:
    weights = network.evolved_weights()
    for weight, value in zip(weights, _unflatten(flat, weights), strict=True):
        weight.copy_(value)
    network.calibrate()


def one_member(network: EvolvedNetwork, flat: Tensor) -> Forward:
    """The forward pass of one member, for any network. It overwrites the network's weights."""
    assign(network, flat[0])
    return lambda observations: network.logits(network.encoder(observations))


def many_members(network: EvolvedNetwork, flat: Tensor) -> Forward:
    """One batched forward pass for all rows of `flat`. Only where `encoder.is_mlp`."""
    weights = network.evolved_weights()
    own = dict(zip(weights, _unflatten(flat, weights), strict=True))
    modules = [*network.encoder.torsos.modules(), network.policy]
    layers: list[Callable[[Tensor], Tensor]] = []  # each maps [members, N, features] to the same
    x = None
    if network.references:
        x = network.encoder.vector(network.reference_batch()).expand(len(flat), -1, -1)
    for module in modules:
        if isinstance(module, nn.Linear):
            bias, matrix = own[module.bias].unsqueeze(1), own[module.weight].mT.contiguous()
            layers.append(partial(torch.baddbmm, bias, batch2=matrix))
        elif isinstance(module, VirtualBatchNorm) and x is not None:
            mean, gain = moments(x, (1,))
            layers.append(partial(torch.addcmul, own[module.shift] - mean * gain, gain))
        elif isinstance(module, nn.Tanh | nn.ReLU | nn.LayerNorm):
            layers.append(module.forward)
        else:
            continue
        x = None if x is None else layers[-1](x)

    def forward(observations: Arrays) -> Tensor:
        x = network.encoder.vector(observations).unsqueeze(1)
        for layer in layers:
            x = layer(x)
        return network.logits_from_head(x.squeeze(1))

    return forward
