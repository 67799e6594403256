"""What every algorithm's network has in common, and all that the tools know of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from impala.core.arrays import Arrays, ArraySpec, Layout, allocate, torch_dtype
from impala.envs.spaces import MASK, EnvSpec
from impala.networks.config import NetworkConfig
from impala.networks.distributions import distribution_for
from impala.networks.encoder import Encoder

LSTM_UNITS = NetworkConfig().lstm_units  # the default


class PolicyNetwork(nn.Module, ABC):
    """An encoder and an optional LSTM; a subclass adds the heads.

    `inputs` holds the observation's parts, `last_action`, `last_reward` and, with masks,
    `action_mask`. The LSTM's two vectors are one `state` tensor, which has width 0 without an
    LSTM. At the start of an episode the last action, the last reward and the state are all zero.
    """

    def __init__(self, spec: EnvSpec, config: NetworkConfig, twin: bool = False) -> None:
        super().__init__()
        self.spec = spec
        self.encoder = Encoder(spec.parts, config, len(spec.tasks) or 1, twin)
        self.distribution = distribution_for(spec.actions)
        lstm_inputs = self.encoder.size + self.distribution.width + 1
        self._units = config.lstm_units if config.lstm else 0
        self._skip = self.encoder.size if config.lstm_skip or not config.lstm else 0
        self.lstm = nn.LSTMCell(lstm_inputs, self._units) if config.lstm else None
        self.state_size, self.feature_size = 2 * self._units, self._units + self._skip

    @abstractmethod
    def logits(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """The input of `distribution`. `mask` is true for the legal actions."""

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Actions as this algorithm takes them when it is not told to be greedy."""
        return self.distribution.sample(logits, generator)

    def initial_state(self, batch: int) -> Tensor:
        return torch.zeros(batch, self.state_size, device=next(self.parameters()).device)

    def input_layout(self, *leading: int) -> Layout:
        layout = {
            part.name: ArraySpec((*leading, *part.shape), torch_dtype(part.dtype))
            for part in self.spec.parts
        }
        action_shape = (*leading, self.spec.actions.size)
        layout["last_action"] = ArraySpec(action_shape, self.distribution.sample_dtype)
        layout["last_reward"] = ArraySpec(leading, torch.float32)
        if self.spec.masked:
            layout[MASK] = ArraySpec((*leading, sum(self.spec.actions.counts)), torch.bool)
        return layout

    def blank_inputs(self, batch: int) -> Arrays:
        """Valid inputs that say nothing: zeros, first categories, and every action legal."""
        inputs = allocate(self.input_layout(batch))
        if self.spec.masked:
            inputs[MASK].fill_(True)
        for part in self.spec.parts:
            if part.starts:
                inputs[part.name][:] = torch.tensor(part.starts).view(part.shape)
        return inputs

    def step(self, inputs: Mapping[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """Features [B, F] and the next state, from inputs [B, ...]."""
        return self._recur(self._encode(inputs), state)

    def unroll(self, inputs: Arrays, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Features [T, B, F] and the last state. `first` [T, B] marks the episodes' starts."""
        flat = {name: array.flatten(0, 1) for name, array in inputs.items()}
        encoded = self._encode(flat).unflatten(0, first.shape)
        if self.lstm is None:
            return encoded, state
        outputs = []
        for x, keep in zip(encoded, ~first.unsqueeze(-1), strict=True):
            output, state = self._recur(x, state * keep)
            outputs.append(output)
        return torch.stack(outputs), state

    def _encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        features: Tensor = self.encoder(inputs)
        if self.lstm is None:
            return features
        action = self.distribution.encode(inputs["last_action"])
        return torch.cat([features, action, inputs["last_reward"].clamp(-1, 1).unsqueeze(1)], 1)

    def _recur(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if self.lstm is None:
            return x, state
        hidden, cell = self.lstm(x, (state[:, : self._units], state[:, self._units :]))
        features = torch.cat([hidden, x[:, : self._skip]], 1) if self._skip else hidden
        return features, torch.cat([hidden, cell], 1)
