"""One package for each family of algorithms: its settings, its actor and its learner."""

from impala.agents.es import ES
from impala.agents.impala import IMPALA
from impala.agents.q import APE_X, DQN, R2D2

ALGORITHMS = {"impala": IMPALA, "ape_x": APE_X, "r2d2": R2D2, "dqn": DQN, "es": ES}
