"""The network that the actors play with: the learner's, averaged and with a sharper policy."""

import copy

import torch

from impala.agents.impala.config import ImpalaConfig
from impala.core.errors import InputError
from impala.networks.actor_critic import ActorCritic
from impala.optim.averaging import WeightAverage

_COOLING_STEPS = 200_000  # a policy that is sharp from the start explores too little


class ActingCopy:
    """A running average of the trained network, whose policy head is divided by the temperature.

    Since the temperature is in the weights, all that reads them plays as the actors do.
    """

    def __init__(self, trained: ActorCritic, config: ImpalaConfig) -> None:
        if config.temperature != 1 and trained.spec.actions.low:
            raise InputError("--temperature applies only to discrete actions")
        self.network, self._trained = copy.deepcopy(trained), trained
        self._average = WeightAverage(self.network, trained, config.average_updates)
        self._extra_gain = 1 / config.temperature - 1

    @torch.no_grad()
    def update(self, earlier_updates: int, step: int) -> None:
        share = self._average.update(earlier_updates)
        if extra := self._extra_gain * min(1, step / _COOLING_STEPS):
            ours, theirs = (list(x.policy.parameters()) for x in (self.network, self._trained))
            torch._foreach_add_(ours, theirs, alpha=share * extra)
