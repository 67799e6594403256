"""The IMPALA learner: batches unrolls, replays recent ones, and takes the optimiser's steps."""

import copy
import statistics
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from impala.agents.contracts import Learner, LearnerContext
from impala.agents.episodes import Episodes, episodes_in
from impala.agents.impala.all_actions import AllActions
from impala.agents.impala.balance import TaskBalance
from impala.agents.impala.config import ImpalaConfig
from impala.agents.impala.growth import annealed, grown, growth_at
from impala.agents.impala.loss import impala_loss, loss_metrics
from impala.agents.impala.loss_module import LossModule
from impala.agents.impala.prediction import Prediction
from impala.agents.optimizer_step import OPTIMIZERS, OptimizerStep, activation_bytes, require_finite
from impala.core.arrays import ArraySpec, Chunk, Layout, layout_bytes
from impala.core.devices import CudaGraph, LateReads, copy_to_device, has_bf16
from impala.core.errors import InputError
from impala.core.user_code import name_code
from impala.networks.actor_critic import ActorCritic
from impala.networks.changed_pixels import UnrollEncoder, suits
from impala.networks.encoder import Encode
from impala.optim.averaging import WeightAverage
from impala.optim.optimizers import Adam, lr_factor
from impala.replay.unrolls import UnrollRing


class _Update(NamedTuple):
    """What the host knows of an update whose results are still on the device."""

    number: int
    steps: int
    scalars: list[str]  # the names of the results' first entries
    known: dict[str, float]


class ImpalaLearner(Learner):
    """Learns from each unroll once while it is fresh, and `replay_ratio` times more on average."""

    def __init__(self, network: ActorCritic, config: ImpalaConfig, context: LearnerContext) -> None:
        self._network, self._first_config, self._context = network, config, context
        epsilon = config.epsilon if config.optimizer == "rmsprop" else Adam.EPSILON
        self._optimizer = OptimizerStep(
            network, config.optimizer, epsilon, config.decay, config.momentum,
            config.optimizer_kwargs,
        )  # fmt: skip
        if config.explore_after and not network.spec.actions.counts:
            raise InputError("--explore_after applies only to discrete actions")
        self._average = None
        if config.average_updates > 1:
            self.acting_network = copy.deepcopy(network)
            self._average = WeightAverage(self.acting_network, network, config.average_updates)
        self._graphs: dict[bool, Callable[[], Tensor]] = {}
        self._added_losses: dict[str, tuple[float, LossModule]] = {}
        self._add_loss("prediction", Prediction, config.prediction_cost)
        if not config.all_action_after:
            self._add_all_actions()
        self._own_loss = None
        if config.loss:
            self._own_loss = LossModule(config.loss, network, self._optimizer, context.seed)
        envs, device = context.layout["reward"].shape[1], context.device
        tasks = len(network.spec.tasks)
        self._balance = None
        if config.balance_tasks and tasks > 1:
            self._balance = TaskBalance(tasks).to(device)
        layout = context.layout | {"version": ArraySpec((1, envs), torch.int64)}
        layout.pop("episode_info", None)
        self._proximal = config.clip_from == "learner"
        if self._proximal:
            layout["proximal_log_prob"] = layout["log_prob"]
        self._ring = UnrollRing(layout, _ring_capacity(config, envs), device)
        self._generator = torch.Generator().manual_seed(context.seed)
        self._chunk_size = envs
        # Replays go between a batch's chunks, since a burst would leave the actors waiting. In an
        # exact run the order must not depend on where it was stopped.
        self._spreads_replays = not context.exact
        self._fresh_versions: deque[int] = deque()
        self._reads: LateReads[_Update] = LateReads()
        self._warmup_left = 0  # steps

        on_gpu = device.type == "cuda"
        self._bf16 = config.bf16 and has_bf16(device)
        if config.compile:
            network.encoder.compile()
        if config.random_shift and all(part.kind != "image" for part in network.spec.parts):
            raise InputError("--random_shift needs an image observation")
        self._lr = torch.zeros((), device=device)
        self._graphed = config.cuda_graph and on_gpu and torch.backends.cuda.is_built()
        if config.cuda_graph and on_gpu and config.optimizer not in OPTIMIZERS:
            raise InputError("--cuda_graph applies only to the built-in optimisers")
        self._set_growth(1)

    def _add_loss(self, key: str, kind: type, cost: float) -> None:
        if cost and key not in self._added_losses:
            module = LossModule(name_code(kind), self._network, self._optimizer, self._context.seed)
            self._added_losses[key] = cost, module
            self._graphs.clear()

    def _add_all_actions(self) -> None:
        if self._network.spec.actions.counts:
            self._add_loss("all_action", AllActions, self._first_config.all_action_cost)

    def _set_growth(self, growth: int) -> None:
        """Set up all that depends on the size of the batch."""
        config, encoder = grown(self._first_config, growth), self._network.encoder
        self._config, self._growth, self._replays_owed = config, growth, 0.0
        if growth > 1:
            self._ring.start_anew(_ring_capacity(config, self._chunk_size))
        self._graphs.clear()
        # An update's inputs stay in place, so that a CUDA graph can read them.
        images, device = (config.length + 1) * config.batch_size, self._context.device
        self._columns = torch.zeros(config.batch_size, dtype=torch.int64, device=device)
        self._shifts = torch.zeros(2, images, dtype=torch.int64, device=device)
        self._encode: Encode | None = None
        if config.random_shift:
            self._encode = partial(encoder.plain, shifts=self._shifts)
        elif config.skip_unchanged and suits(encoder):
            self._encode = UnrollEncoder(encoder, config.batch_size)

    def add(self, chunk: Chunk) -> Episodes:
        versions = torch.full_like(chunk.arrays["episode_length"][:1], chunk.version)
        log_probs = chunk.arrays["log_prob"]
        self._ring.add(chunk.arrays | {"version": versions, "proximal_log_prob": log_probs})
        self._fresh_versions += [chunk.version] * versions.numel()
        if 0 < self._warmup_left <= log_probs.numel():
            self._graphs.clear()  # they leave the features' mean as it is
        self._warmup_left -= log_probs.numel()
        return episodes_in(chunk, self._network.spec.tasks)

    def ready(self) -> bool:
        config, fresh, put_off = self._config, self._ring.fresh, 0.0
        if self._spreads_replays:
            to_come = max(0, config.batch_size - fresh - self._chunk_size)
            put_off = config.replay_ratio * to_come / config.batch_size
        return self._replays_owed - put_off >= 1 or fresh >= config.batch_size

    def settled(self) -> bool:
        self._spreads_replays = False  # the run has all its chunks
        return not self.ready()

    def update(self, step: int) -> dict[str, float]:
        if 0 < self._config.anneal_after <= step:
            self._first_config, self._config = annealed(self._first_config), annealed(self._config)
            self._graphs.clear()  # they hold the old entropy cost
        config, fresh = self._config, self._replays_owed < 1
        lr = config.lr * lr_factor(
            config.lr_schedule, step, self._context.total_steps, config.lr_decay_steps,
            config.lr_floor,
        )  # fmt: skip
        if self._warmup_left > 0:
            lr *= 1 - self._warmup_left / config.resume_warmup
        known = {"lr": lr}
        if step >= config.all_action_after:
            self._add_all_actions()
        if fresh:
            columns = self._ring.fresh_columns(config.batch_size)
            self._replays_owed += config.replay_ratio
            versions = [self._fresh_versions.popleft() for _ in range(config.batch_size)]
            known["policy_lag"] = self.updates - statistics.fmean(versions)
        else:
            columns = self._ring.random_columns(config.batch_size, self._generator)
            self._replays_owed -= 1

        copy_to_device(self._columns, columns)
        if most := config.random_shift:
            shifts = torch.randint(-most, most + 1, self._shifts.shape, generator=self._generator)
            copy_to_device(self._shifts, shifts)
        if self._graphed and lr > 0:
            if fresh not in self._graphs:
                learn = partial(self._learn, fresh, self._lr)
                self._graphs[fresh] = CudaGraph(learn, self._context.device)
            self._lr.fill_(lr)
            results = self._graphs[fresh]()
        else:
            results = self._learn(fresh, lr or None)
        if self._average and lr > 0:
            self._average.update(self.updates)
        steps = config.length * config.batch_size
        self._reads.start(results, _Update(self.updates, steps, self._scalars, known))
        self.updates += 1
        if (growth := growth_at(step, config)) > self._growth:
            self._set_growth(growth)
        return self._finished_metrics()

    def _learn(self, fresh: bool, lr: float | Tensor | None) -> Tensor:
        """All the device's work for one update. Returns what the metrics need, as one vector."""
        network, config, batch = self._network, self._config, self._ring.gather(self._columns)
        is_proximal = fresh and self._proximal  # then the policy has not moved yet
        with network.encoder.using(self._encode):
            terms = impala_loss(network, batch, config, self._bf16, self._balance, not is_proximal)
        if is_proximal:
            self._ring.overwrite("proximal_log_prob", self._columns, terms.log_probs.detach())
        for key, (cost, module) in self._added_losses.items():
            added = module(terms)
            terms.log(f"{key}_loss", added / terms.values.numel())
            terms.total = terms.total + cost * added
        loss = self._own_loss(terms) if self._own_loss else terms.total
        norm = self._optimizer.descend(loss, lr, config.max_grad_norm)
        if lr is not None:
            if self._warmup_left <= 0:
                network.encoder.update_feature_statistics()
            if self._balance:
                task = batch["task"]
                self._balance.update(terms.advantages / network.value.spread_of(task), task)
            if fresh:
                network.encoder.update_input_statistics(batch)
            if fresh and config.normalize_values:
                network.value.update(terms.value_targets, batch.get("task"))
        scalars = {"total_loss": loss.detach().float(), "grad_norm": norm, **terms.logged}
        self._scalars = list(scalars)
        return torch.cat([x.flatten() for x in (*scalars.values(), *terms.per_step())])

    def _finished_metrics(self) -> dict[str, float]:
        """The metrics of the updates that the device has finished; on a CPU, of this one."""
        metrics: dict[str, float] = {}
        for results, update in self._reads.finished():
            values, count = results.numpy(), len(update.scalars)
            scalars = dict(zip(update.scalars, values[:count].tolist(), strict=True))
            scalars["total_loss"] /= update.steps
            metrics |= loss_metrics(values[count:].reshape(-1, update.steps), self._config)
            metrics |= scalars | update.known
            require_finite(metrics, update.number)
        return metrics

    def _loss_modules(self) -> dict[str, LossModule]:
        modules = {key: module for key, (_, module) in self._added_losses.items()}
        return modules | ({"loss": self._own_loss} if self._own_loss else {})

    def state_dict(self) -> dict[str, Any]:
        state = {
            "updates": self.updates,
            "growth": self._growth,
            **self._optimizer.state_dict(),
            "generator": self._generator.get_state(),
        }
        state |= {key: module.state_dict() for key, module in self._loss_modules().items()}
        if self._balance:
            state["balance"] = dict(self._balance.state_dict())
        if self._average:
            state["trained_network"] = dict(self._network.state_dict())
        if self._context.exact:
            state |= {"ring": self._ring.state_dict(), "replays_owed": self._replays_owed}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates, self._warmup_left = state["updates"], self._config.resume_warmup
        self._set_growth(min(state.get("growth", 1), self._config.batch_growth))
        self._generator.set_state(state["generator"])
        self._optimizer.load_state_dict(state)
        if self.acting_network:  # the checkpoint's network is loaded first, and is the average
            self.acting_network.load_state_dict(self._network.state_dict())
            if "trained_network" in state:
                self._network.load_state_dict(state["trained_network"])
        if "all_action" in state:
            self._add_all_actions()
        for key, module in self._loss_modules().items():
            module.load_state_dict(state.get(key))
        if self._balance and "balance" in state:
            self._balance.load_state_dict(state["balance"])
        if "ring" in state and self._ring.load_state_dict(state["ring"]):
            self._replays_owed, ring = state["replays_owed"], state["ring"]
            versions = ring["arrays"]["version"][0].tolist()
            fresh = range(ring["taken"], ring["added"])
            self._fresh_versions += [versions[number % len(versions)] for number in fresh]


def _ring_capacity(config: ImpalaConfig, envs: int) -> int:
    return config.batch_size * (config.replay_batches if config.replay_ratio else 1) + envs


def learner_bytes(network: ActorCritic, config: ImpalaConfig, layout: Layout) -> int:
    """The memory for the ring, and for what the backward pass keeps of the largest batch."""
    config, envs = grown(config, config.batch_growth), layout["reward"].shape[1]
    unrolls = _ring_capacity(config, envs) + config.batch_size
    activations = activation_bytes(network) * config.length * config.batch_size
    return unrolls * layout_bytes(layout) // envs + activations
