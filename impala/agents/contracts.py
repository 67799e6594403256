"""What the runtime needs from an algorithm. Neither side knows more of the other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from impala.arrays import Arrays, Chunk, Layout, Order
from impala.envs.batch import EnvBatch
from impala.envs.spaces import EnvSpec
from impala.networks.config import NetworkConfig
from impala.networks.policy_network import PolicyNetwork


class Seat(NamedTuple):
    """An actor that is free to play."""

    actor: int
    rank: int  # among the `actors` that take part now
    actors: int


class Played(NamedTuple):
    """What a chunk adds to the logs.

    `episodes` has each finished episode's row, by the step of the chunk that ended it, from 1.
    A row marked `exploring` does not count towards the score.
    """

    steps: int
    episodes: dict[int, dict[str, Any]]


def played_in(chunk: Chunk) -> Played:
    """For a chunk with `episode_layout`."""
    returns = chunk.arrays["episode_return"].numpy().ravel()
    lengths = chunk.arrays["episode_length"].numpy().ravel()
    episodes = {
        i + 1: {"episode_return": float(returns[i]), "episode_length": int(lengths[i])}
        for i in np.flatnonzero(lengths).tolist()
    }
    return Played(len(lengths), episodes)


class Actor(Protocol):
    """Plays with the network that it was given. It knows nothing of processes."""

    def fill(self, arrays: Arrays, order: Order = ...) -> None:
        """Write one whole chunk."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Orders(Protocol):
    """Tells each actor what to play next. By default there is nothing to tell."""

    def order(self, seat: Seat) -> Order | None:
        """None lets the actor wait; it is asked for again after each chunk and update."""
        return {}

    def withdraw(self, actor: int) -> None:
        """No chunk will come for this actor's last order."""
        return None


class Learner(Orders, Protocol):
    """Trains the network that it was given. It owns batching and replay."""

    updates: int

    def add(self, chunk: Chunk) -> Played:
        """Copy what is needed: the chunk's memory is reused. Only called when not `ready`."""

    def ready(self) -> bool: ...

    def settled(self) -> bool:
        """Whether a run that has all its steps may end here."""
        return not self.ready()

    def update(self, step: int) -> dict[str, float]:
        """One optimiser step. Returns figures for the logs."""

    def state_dict(self) -> dict[str, Any]:
        """All but the network, as tensors and plain data."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class HasReplay(Protocol):
    """The learner of an algorithm that has the setting `save_replay`."""

    def replay_state(self) -> dict[str, Any]: ...

    def load_replay_state(self, state: dict[str, Any]) -> bool:
        """False, and nothing is loaded, if it was saved with other sizes."""


@dataclass(frozen=True)
class LearnerContext:
    """What the run decides for a learner."""

    layout: Layout
    device: torch.device
    seed: int
    total_steps: int
    exact: bool  # `state_dict` must hold everything that affects a later update
    make_envs: Callable[[int, int], EnvBatch] | None = None  # count, seed; only in a new run


@dataclass(frozen=True)
class Algorithm:
    """`Any` stands for an instance of `config`, or for the network that `network` builds."""

    config: type
    network: Callable[[EnvSpec, NetworkConfig, Any], PolicyNetwork]
    chunk_layout: Callable[[Any, Any, int], Layout]  # network, config, environments
    learner_bytes: Callable[[Any, Any, Layout], int]  # network, config: a rough estimate
    actor: Callable[[Any, Any, EnvBatch, int], Actor]  # network, config, environments, seed
    learner: Callable[[Any, Any, LearnerContext], Learner]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where they differ from the usual
    fixed: Mapping[str, Any] = field(default_factory=dict)  # shared settings that offer no choice
    replay_bytes: Callable[[Any, Any], int] = lambda network, config: 0  # never on the GPU
    image_torso: str = "shallow"
    sizes: str = "--envs_per_actor, --length or --batch_size"  # what to lower if memory is short
    extra_tags: Mapping[str, str] = field(default_factory=dict)  # figure: second TensorBoard tag
    repeatable: bool = False  # its weights never depend on timing, so actors need not take turns
