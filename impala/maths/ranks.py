"""Fitness shaping and the gradient estimate of Evolution Strategies."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def _ranks(returns: np.ndarray) -> np.ndarray:
    """1 for the best. Equal returns share the mean of their places."""
    _, group, sizes = np.unique(-returns, return_inverse=True, return_counts=True)
    return np.asarray((sizes.cumsum() - (sizes - 1) / 2)[group])


def centred_ranks(returns: np.ndarray) -> np.ndarray:
    """From 0.5 for the best to −0.5 for the worst."""
    return np.asarray(0.5 - (_ranks(returns) - 1) / (len(returns) - 1))


def log_utilities(returns: np.ndarray) -> np.ndarray:
    """max(0, log(n/2 + 1) − log rank), centred. Its range is 1, so one rate suits both shapings."""
    utilities = np.maximum(0, 1 - np.log(_ranks(returns)) / np.log(len(returns) / 2 + 1))
    return np.asarray(utilities - utilities.mean())


def mirrored_gradient(utilities: np.ndarray, noises: Iterable[Tensor], sigma: float) -> Tensor:
    """`utilities` are those of θ + σε₀, θ − σε₀, θ + σε₁ and so on. It points uphill."""
    differences = (utilities[0::2] - utilities[1::2]) / (len(utilities) * sigma)
    terms = (noise * float(x) for x, noise in zip(differences, noises, strict=True))
    return sum(terms, start=torch.zeros(()))
