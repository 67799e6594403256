"""One package for each algorithm: its settings, its actor and its learner."""

from impala.agents.impala import IMPALA

ALGORITHMS = {"impala": IMPALA}
