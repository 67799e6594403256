"""What the runtime needs from an algorithm. Neither side knows more of the other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from impala.arrays import Arrays, Chunk, Layout
from impala.envs.batch import EnvBatch
from impala.envs.spaces import EnvSpec
from impala.networks.config import NetworkConfig
from impala.networks.policy_network import PolicyNetwork


class Actor(Protocol):
    """Plays with the network that it was given. It knows nothing of processes."""

    def fill(self, arrays: Arrays) -> None:
        """Write one whole chunk."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Learner(Protocol):
    """Trains the network that it was given. It owns batching and replay."""

    updates: int

    def add(self, chunk: Chunk) -> None:
        """Copy what is needed: the chunk's memory is reused. Only called when not `ready`."""

    def ready(self) -> bool: ...

    def update(self, step: int) -> dict[str, float]:
        """One optimiser step. Returns figures for the logs."""

    def state_dict(self) -> dict[str, Any]:
        """All but the network, as tensors and plain data."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class LearnerContext:
    """What the run decides for a learner."""

    layout: Layout
    device: torch.device
    seed: int
    total_steps: int
    exact: bool  # `state_dict` must hold everything that affects a later update


@dataclass(frozen=True)
class Algorithm:
    """`Any` stands for an instance of `config`, or for the network that `network` builds."""

    config: type
    network: Callable[[EnvSpec, NetworkConfig], PolicyNetwork]
    chunk_layout: Callable[[Any, Any, int], Layout]  # network, config, environments
    learner_bytes: Callable[[Any, Any, Layout], int]  # network, config: a rough estimate
    actor: Callable[[Any, Any, EnvBatch, int], Actor]  # network, config, environments, seed
    learner: Callable[[Any, Any, LearnerContext], Learner]
