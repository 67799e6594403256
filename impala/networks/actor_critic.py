"""A policy head and a value head, on shared features or each on its own."""

from torch import Tensor, nn

from impala.envs.spaces import EnvSpec
from impala.networks.config import NetworkConfig
from impala.networks.normalizers import ValueHead
from impala.networks.policy_network import PolicyNetwork
from impala.networks.torsos import initialise


class _HalfLinear(nn.Linear):
    """A head that takes all the features, and reads the first or the second half of them."""

    def __init__(self, features: int, outputs: int, half: int, gain: float = 1.0) -> None:
        super().__init__(features // 2, outputs)
        self._half, self._gain = half, gain

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.chunk(2, -1)[self._half] * self._gain)


class ActorCritic(PolicyNetwork):
    """IMPALA's network. With several tasks it has one policy, and a value for each task."""

    def __init__(self, spec: EnvSpec, config: NetworkConfig, separate_value: bool = False) -> None:
        super().__init__(spec, config, separate_value)
        self.policy = nn.Linear(self.feature_size, self.distribution.width)
        self.value = ValueHead(self.feature_size, len(spec.tasks) or 1)
        if separate_value:
            # The gain lets the policy move more slowly than the value at one learning rate.
            self.policy = _HalfLinear(self.feature_size, self.policy.out_features, 0, gain=0.3)
            self.value.linear = _HalfLinear(self.feature_size, self.value.linear.out_features, 1)
        initialise(self.policy, gain=0.01)
        initialise(self.value.linear, gain=0.1)

    def logits(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.distribution.logits(self.policy(features).float(), mask)
