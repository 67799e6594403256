"""What takes the noise out of late updates: a growing batch (Smith et al. 2018), and annealing."""

import dataclasses
import math

from impala.agents.impala.config import LONG_RUN_STEPS, ImpalaConfig

_MOST_REPLAY_STEPS = 65_536  # where the replay stops growing: about 2 GB on Atari


def growth_at(step: int, config: ImpalaConfig) -> int:
    """How many times its first size the batch has at `step`."""
    return min(config.batch_growth, 1 << (step // LONG_RUN_STEPS).bit_length())


def grown(config: ImpalaConfig, growth: int) -> ImpalaConfig:
    """The settings of a learner whose batch has grown by this factor."""
    batch_size = config.batch_size * growth
    unrolls = max(_MOST_REPLAY_STEPS // config.length, config.batch_size * config.replay_batches)
    return dataclasses.replace(
        config,
        batch_size=batch_size,
        # A larger batch costs less for each unroll, which pays for more replay.
        replay_ratio=config.replay_ratio * math.sqrt(growth),
        replay_batches=min(config.replay_batches, math.ceil(unrolls / batch_size)),
    )


def annealed(config: ImpalaConfig) -> ImpalaConfig:
    """The settings of a learner that has passed `anneal_after`."""
    return dataclasses.replace(
        config, lr=config.lr / 4, entropy_cost=config.entropy_cost / 4, anneal_after=0
    )
