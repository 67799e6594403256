"""All that a process needs to know to take part in a run."""

from collections.abc import Callable
from dataclasses import dataclass

import cloudpickle
import gymnasium as gym
import torch

from impala.arrays import Layout
from impala.envs.batch import EnvBatch
from impala.envs.spaces import EnvSpec
from impala.errors import InputError, one_line
from impala.networks.policy_network import PolicyNetwork
from impala.runtime.config import Settings
from impala.seeding import Stream, derive_seed


@dataclass(frozen=True)
class Job:
    settings: Settings
    spec: EnvSpec

    def build_network(self) -> PolicyNetwork:
        """Always in eval mode: dropout or batch statistics would set learner and actors apart."""
        with torch.random.fork_rng(devices=[]):
            seed = derive_seed(self.settings.run.seed, Stream.NETWORK)
            torch.default_generator.manual_seed(seed)
            network = self.settings.algorithm.network(
                self.spec, self.settings.network, self.settings.agent
            )
        for weight in network.parameters():
            if weight.dim() == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        return network.eval()

    def chunk_layout(self, network: PolicyNetwork) -> Layout:
        settings = self.settings
        return settings.algorithm.chunk_layout(network, settings.agent, settings.run.envs_per_actor)

    def make_envs(
        self, count: int, seed: int, heartbeat: Callable[[], None] = lambda: None
    ) -> EnvBatch:
        return EnvBatch(self.settings.env, self.spec, count, seed, heartbeat)

    def pack(self) -> bytes:
        """For this launcher's own children only. Code from a notebook travels by value."""
        registration = gym.registry.get(self.settings.env.name)
        try:
            return cloudpickle.dumps((self, registration))  # type: ignore[no-any-return]
        except Exception as error:
            raise InputError(
                f"the environment or torso cannot be sent to another process ({one_line(error)}); "
                "define it in a module, or use actors=0"
            ) from error

    @staticmethod
    def unpack(data: bytes) -> "Job":
        job, registration = cloudpickle.loads(data)
        if registration is not None:
            gym.registry.setdefault(registration.id, registration)
        return job  # type: ignore[no-any-return]
