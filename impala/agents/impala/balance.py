"""Weights that give every task an equal say in the policy's gradient."""

import torch
from torch import Tensor, nn

_RATE = 1 / 200  # of the running averages, for each update
_LIMIT = 3.0  # a task that is solved, or has found no reward, has only noise to amplify
_TINY = 1e-6


class TaskBalance(nn.Module):
    """Brings each task's advantages to the mean size of all tasks'.

    PopArt evens out the returns. But in those units a task whose rewards are hard to foresee still
    has larger advantages than the others, and would take most of the shared features.
    """

    squares: Tensor
    unrolls: Tensor

    def __init__(self, tasks: int) -> None:
        super().__init__()
        self.register_buffer("squares", torch.zeros(tasks))
        self.register_buffer("unrolls", torch.zeros(tasks))

    def forward(self, task: Tensor) -> Tensor:
        """The weight of each column of a batch, from the index of its task."""
        sizes = ((self.squares + _TINY) / (self.unrolls + _TINY)).sqrt()
        return (sizes.mean() / sizes).clamp(1 / _LIMIT, _LIMIT)[task]

    def update(self, advantages: Tensor, task: Tensor) -> None:
        """Follow the sizes of advantages [T, B]."""
        tasks = torch.arange(len(self.squares), device=task.device)
        members = (task.view(-1, 1) == tasks).float()
        self.squares.lerp_(advantages.square().mean(0) @ members, _RATE)
        self.unrolls.lerp_(members.sum(0), _RATE)
