"""Exploration for environments in which the policy finds no reward."""

import torch
from torch import Tensor

from impala.core.arrays import Arrays, copy_arrays
from impala.envs.spaces import Actions

_SPREAD = 3.0  # of a lean, in logits; one or two actions then get most of the probability
_SPELL = 128  # steps, on average


class Leaning:
    """Random offsets to the logits of each environment that has long gone without a reward.

    Independent random actions cancel out, so they never cross a road or reach full speed. A lean
    lasts, like the repeated actions of εz-greedy (Dabney et al. 2021). It is part of the behaviour
    policy, so V-trace corrects for it. Half of the spells have no lean, and a reward in one of
    those shows that the policy needs no more help.
    """

    def __init__(self, after: int, envs: int, actions: Actions) -> None:
        self._after, self._choices = after, sum(actions.counts)
        self._waited = torch.zeros(envs, dtype=torch.int64)
        self.offsets = torch.zeros(envs, self._choices + 2 * len(actions.low))

    def update(self, rewards: Tensor, generator: torch.Generator) -> None:
        """Follow an unroll's rewards [T, B], which are those of the first B environments."""
        steps, envs = rewards.shape
        waited, offsets = self._waited[:envs], self.offsets[:envs, : self._choices]
        waited.add_(steps).mul_(offsets.any(1) | (rewards == 0).all(0))
        if (stuck := waited >= self._after).any():
            ends, leans = torch.rand(2, envs, generator=generator)
            drawn = _SPREAD * torch.randn(offsets.shape, generator=generator)
            new = stuck & (ends < steps / _SPELL)
            offsets[new] = (drawn * (leans < 0.5).unsqueeze(1))[new]

    def rotate(self, places: int) -> None:
        """Keep in step with `Rollout.rotate`."""
        for array in self.state_dict().values():
            array.copy_(array.roll(-places, 0))

    def state_dict(self) -> Arrays:
        return {"waited": self._waited, "offsets": self.offsets}

    def load_state_dict(self, state: Arrays) -> None:
        copy_arrays(self.state_dict(), state)
