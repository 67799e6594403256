"""A running average of a network's weights (Polyak and Juditsky 1992)."""

import torch
from torch import nn

_WARM_UP = 10  # a young run averages over a tenth of its updates, to forget the random start


class WeightAverage:
    """Moves the state of `average` towards that of `trained`, a network of the same kind.

    Running statistics are averaged too, since they belong with the weights. Counts are copied.
    """

    def __init__(self, average: nn.Module, trained: nn.Module, span: int) -> None:
        self._span = span
        ours, theirs = average.state_dict(), trained.state_dict()
        reals = [name for name, x in ours.items() if x.is_floating_point()]
        counts = [name for name in ours if name not in reals]
        self._reals = [ours[name] for name in reals], [theirs[name] for name in reals]
        self._counts = [ours[name] for name in counts], [theirs[name] for name in counts]

    def update(self, earlier_updates: int) -> None:
        share = max(1 / self._span, _WARM_UP / (_WARM_UP + earlier_updates))
        torch._foreach_lerp_(*self._reals, share)
        if self._counts[0]:
            torch._foreach_copy_(*self._counts)
