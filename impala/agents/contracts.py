"""What the runtime needs from an algorithm. Neither side knows more of the other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from impala.agents.episodes import Episodes
from impala.core.arrays import NO_ORDER, Arrays, Chunk, Layout, Order
from impala.envs.batch import EnvBatch
from impala.envs.spaces import EnvSpec
from impala.networks.config import NetworkConfig
from impala.networks.policy_network import PolicyNetwork
from impala.settings.fields import Setting


class ActorInfo(NamedTuple):
    """Identifies an actor that is free to play."""

    actor: int
    rank: int  # among the `actors` that take part now
    actors: int


class Actor(ABC):
    """Plays with the network that it was given. It knows nothing of processes."""

    @abstractmethod
    def fill(self, arrays: Arrays, order: Order = NO_ORDER) -> None:
        """Write one whole chunk."""

    def state_dict(self) -> dict[str, Any]:
        """What it carries from one chunk to the next, for an exact resume."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


class Orders:
    """Tells each actor what to play next. By default there is nothing to tell."""

    def order(self, info: ActorInfo) -> Order | None:
        """The actor's next order. None lets it wait until after the next chunk or update."""
        return {}

    def withdraw(self, actor: int) -> None:
        """Called when no chunk will come for this actor's last order."""


class Learner(Orders, ABC):
    """Trains the network that it was given. It owns batching and replay."""

    updates = 0
    saves_replay = False  # whether `replay_state` goes to a file beside the checkpoint
    # If set, this plays and is the checkpoint's network. `state_dict` then saves the trained one.
    acting_network: PolicyNetwork | None = None

    @abstractmethod
    def add(self, chunk: Chunk) -> Episodes:
        """Copy a chunk, whose memory is then reused. Only called when not `ready`."""

    @abstractmethod
    def ready(self) -> bool:
        """Whether there is enough data for an update."""

    def prepare(self, make_envs: Callable[[int, int], EnvBatch]) -> None:
        """Play before the actors start, if need be. Called again after a fault or a resume."""

    def settled(self) -> bool:
        """Whether a run that has all its steps may end here."""
        return not self.ready()

    @abstractmethod
    def update(self, step: int) -> dict[str, float]:
        """Take one optimiser step, and return metrics for the logs."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Everything to save except the network, as tensors and plain data."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def replay_state(self) -> dict[str, Any]:
        return {}

    def load_replay_state(self, state: dict[str, Any]) -> bool:
        """Load a saved replay. Returns False, and loads nothing, if it has other sizes."""
        return False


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
    """A settings class, and how to build the parts of a run from an instance of it."""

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
    extra_tags: Mapping[str, str] = field(default_factory=dict)  # metric: second TensorBoard tag
    multi_task: bool = False  # it can train one network on several tasks
    repeatable: bool = False  # its weights never depend on timing, so actors need not take turns
    # Where they differ in continuous control: with continuous actions, and without images.
    control_defaults: Mapping[str, Any] = field(default_factory=dict)

    def for_control(self, name: str, rules: Setting) -> Setting:
        """A setting's rules in continuous control. An entry of `defaults` or `fixed` still wins."""
        if name not in self.control_defaults or name in {*self.defaults, *self.fixed}:
            return rules
        return rules.with_default(self.control_defaults[name])
