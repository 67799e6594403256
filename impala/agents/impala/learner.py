"""The IMPALA learner: batches unrolls, replays recent ones, and takes the optimiser's steps."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from impala.agents.contracts import LearnerContext
from impala.agents.impala.config import ImpalaConfig
from impala.agents.impala.loss import Loss, impala_loss
from impala.arrays import Arrays, ArraySpec, Chunk, Layout, layout_bytes
from impala.console import say
from impala.errors import NonFiniteError
from impala.maths.optimizers import Adam, Muon, Optimizer, RMSProp, lr_factor
from impala.networks.actor_critic import ActorCritic
from impala.replay.unrolls import UnrollRing


class ImpalaLearner:
    def __init__(self, network: ActorCritic, config: ImpalaConfig, context: LearnerContext) -> None:
        self._network, self._config, self._context = network, config, context
        self._weights = list(network.parameters())
        self._optimizers = _build_optimizers(network, config)
        envs = context.layout["reward"].shape[1]
        layout = context.layout | {"version": ArraySpec((1, envs), torch.int64)}
        self._ring = UnrollRing(layout, _ring_capacity(config, envs), context.device)
        self._generator = torch.Generator().manual_seed(context.seed)
        self._replays_owed = 0.0
        self.updates = 0
        on_gpu = context.device.type == "cuda"
        self._bf16 = config.bf16 and on_gpu and torch.cuda.is_bf16_supported(False)
        if config.compile:
            network.encoder.compile()

    def add(self, chunk: Chunk) -> None:
        versions = torch.full_like(chunk.arrays["episode_length"][:1], chunk.version)
        self._ring.add(chunk.arrays | {"version": versions})

    def ready(self) -> bool:
        return self._replays_owed >= 1 or self._ring.fresh >= self._config.batch_size

    def update(self, step: int) -> dict[str, float]:
        config = self._config
        fresh = self._replays_owed < 1
        if fresh:
            batch = self._ring.take_fresh(config.batch_size)
            self._replays_owed += config.replay_ratio
        else:
            batch = self._ring.sample(config.batch_size, self._generator)
            self._replays_owed -= 1
        lr = config.lr * lr_factor(
            config.lr_schedule, step, self._context.total_steps, config.lr_decay_steps
        )

        loss = impala_loss(self._network, batch, config, self._bf16)
        for weight in self._weights:
            weight.grad = None
        loss.total.backward()
        norm = nn.utils.clip_grad_norm_(
            self._weights, config.max_grad_norm or math.inf, foreach=True
        )
        figures = loss.figures | {"grad_norm": norm}
        if fresh:
            figures["policy_lag"] = (self.updates - batch["version"]).float().mean()
        result = _as_finite_numbers(figures, self.updates)

        if lr > 0:
            for optimizer in self._optimizers:
                optimizer.step(lr)
            self._update_statistics(batch, loss, fresh)
        self.updates += 1
        return result | {"lr": lr}

    def _update_statistics(self, batch: Arrays, loss: Loss, fresh: bool) -> None:
        self._network.encoder.update_feature_statistics()
        if fresh:
            self._network.encoder.update_input_statistics(batch)
            if self._config.normalize_values:
                self._network.value.update(loss.value_targets)

    def state_dict(self) -> dict[str, Any]:
        state = {
            "updates": self.updates,
            "optimizer_name": self._config.optimizer,
            "optimizer": [optimizer.state_dict() for optimizer in self._optimizers],
            "generator": self._generator.get_state(),
        }
        if self._context.exact:
            state |= {"ring": self._ring.state_dict(), "replays_owed": self._replays_owed}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        self._generator.set_state(state["generator"])
        if state["optimizer_name"] == self._config.optimizer:
            for optimizer, saved in zip(self._optimizers, state["optimizer"], strict=True):
                optimizer.load_state_dict(saved)
        else:
            say(f"The optimiser is now {self._config.optimizer}, so its moments start afresh.")
        if "ring" in state and self._ring.load_state_dict(state["ring"]):
            self._replays_owed = state["replays_owed"]


def _as_finite_numbers(figures: dict[str, Tensor], update: int) -> dict[str, float]:
    values = torch.stack(list(figures.values())).tolist()  # one transfer from a GPU
    numbers = dict(zip(figures, values, strict=True))
    for name, number in numbers.items():
        if not math.isfinite(number):
            raise NonFiniteError(
                f"non-finite loss in update {update + 1}: {name} is {number}; "
                "try a lower --lr, or check the scale of the rewards"
            )
    return numbers


def _build_optimizers(network: ActorCritic, config: ImpalaConfig) -> list[Optimizer]:
    weights: list[Tensor] = list(network.parameters())
    if config.optimizer == "rmsprop":
        return [RMSProp(weights, config.decay, config.momentum, config.epsilon)]
    if config.optimizer == "adam":
        return [Adam(weights)]
    matrices = {weight: None for weight in network.encoder.parameters() if weight.dim() > 1}
    return [Muon(list(matrices)), Adam([weight for weight in weights if weight not in matrices])]


def _ring_capacity(config: ImpalaConfig, envs: int) -> int:
    return config.batch_size * (config.replay_batches if config.replay_ratio else 1) + envs


def learner_bytes(network: ActorCritic, config: ImpalaConfig, layout: Layout) -> int:
    """The ring, and what the backward pass keeps of one batch."""
    envs = layout["reward"].shape[1]
    kept: list[int] = []

    def count(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] == (3,):  # the probe's batch size tells activations from weights
            kept.append(tensor.nbytes // 3)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        network.step(network.blank_inputs(3), network.initial_state(3))
    unrolls = _ring_capacity(config, envs) + config.batch_size
    return unrolls * layout_bytes(layout) // envs + sum(kept) * config.length * config.batch_size
