"""Random and human scores of the 57 standard games, and statistics of returns.

atari57_scores.csv is DeepMind's published table (as in google-deepmind/dqn_zoo), measured with
1 to 30 no-op starts and a cap of 108,000 frames.
"""

import csv
import math
import statistics
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np


class Baseline(NamedTuple):
    random: float
    human: float

    def normalize(self, score: float) -> float:
        return (score - self.random) / (self.human - self.random)


def baseline(game: str) -> Baseline | None:
    table = resources.files("impala.tools").joinpath("atari57_scores.csv").read_text()
    for row in csv.DictReader(table.splitlines()):
        if row["game"] == game:
            return Baseline(float(row["random"]), float(row["human"]))
    return None


def confidence_interval(returns: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean. One episode has none."""
    if len(returns) < 2:
        return None
    # With t = √df · tan θ the density is proportional to cos(θ)^(df - 1), so no SciPy is needed.
    freedom, angles = len(returns) - 1, np.linspace(0, math.pi / 2, 200_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    t = math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))
    mean, margin = (
        statistics.fmean(returns),
        t * statistics.stdev(returns) / math.sqrt(len(returns)),
    )
    return mean - margin, mean + margin
