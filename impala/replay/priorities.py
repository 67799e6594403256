"""Sampling in proportion to priorities, a whole batch at a time."""

import itertools

import numpy as np

_FAN_OUT = 32  # NumPy's cost is in its calls, so a wide and flat tree beats a binary one
_SMALLEST = 1e-6  # no entry is ruled out for ever


class SumTree:
    """Each sum is computed afresh from its children, so rounding errors never build up."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # [nodes, children], the leaves first
        while not self._levels or size > 1:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))
        self.leaves = self._levels[0].reshape(-1)

    def set(self, indices: np.ndarray, values: np.ndarray | float) -> None:
        for level in self._levels:
            level.reshape(-1)[indices] = values
            indices = indices // _FAN_OUT
            values = level[indices].sum(1)

    def rebuild(self) -> None:
        """After `leaves` were written directly."""
        for level, above in itertools.pairwise(self._levels):
            above.reshape(-1)[: len(level)] = level.sum(1)

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The leaves at these shares of the total, from 0 to 1. Never one that holds 0."""
        nodes, rows = np.zeros(len(shares), np.int64), np.arange(len(shares))
        mass = shares * self._levels[-1].sum()
        for level in reversed(self._levels):
            children = level[nodes]
            ends = children.cumsum(1)
            mass = mass.clip(0, ends[:, -1] * (1 - 1e-12))
            child = (ends > mass[:, None]).argmax(1)
            mass = mass - ends[rows, child] + children[rows, child]
            nodes = nodes * _FAN_OUT + child
        return nodes


class Priorities:
    """A ring of priorities. An entry's number counts all that were ever added, and names it for
    good: its slot is `number % capacity`, and an update for an overwritten number does nothing.
    """

    def __init__(self, capacity: int, alpha: float) -> None:
        self.capacity, self._alpha = capacity, alpha
        self.tree = SumTree(capacity)
        self.added = 0

    def add(self, priorities: np.ndarray) -> np.ndarray:
        """Returns the new entries' numbers."""
        numbers = np.arange(self.added, self.added + len(priorities))
        self.added += len(priorities)
        self.update(numbers, priorities)
        return numbers

    def update(self, numbers: np.ndarray, priorities: np.ndarray) -> None:
        live = numbers >= self.added - self.capacity
        masses = np.maximum(priorities[live], _SMALLEST, dtype=np.float64) ** self._alpha
        self.tree.set(numbers[live] % self.capacity, np.maximum(masses, 1e-300))

    def remove(self, numbers: np.ndarray) -> None:
        self.tree.set(numbers % self.capacity, 0.0)

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Numbers drawn with probability ∝ priority^α, one from each of `count` equal strata."""
        slots = self.tree.find((np.arange(count) + random.random(count)) / count)
        return np.asarray(self.added - 1 - (self.added - 1 - slots) % self.capacity)

    def importance_weights(self, numbers: np.ndarray, beta: float) -> np.ndarray:
        """probability^−β, scaled so that the largest of the batch is 1."""
        masses = self.tree.leaves[numbers % self.capacity]
        return np.asarray((masses.min() / masses) ** beta, np.float32)
