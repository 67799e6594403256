"""The IMPALA actor: plays its environments with one forward pass a step, and records unrolls."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from impala.agents.contracts import Actor
from impala.agents.episodes import record_episodes
from impala.agents.impala.config import ImpalaConfig
from impala.agents.impala.exploration import Leaning
from impala.agents.rollout import Rollout
from impala.core.arrays import NO_ORDER, Arrays, ArraySpec, Layout, Order, allocate, episode_layout
from impala.envs.batch import EnvBatch
from impala.networks.actor_critic import ActorCritic
from impala.networks.changed_pixels import StepEncoder, suits


def unroll_layout(network: ActorCritic, config: ImpalaConfig, envs: int) -> Layout:
    """A chunk of unrolls. The inputs have one extra row, which also opens the next unroll."""
    steps = (config.length, envs)
    inputs = network.input_layout(config.length + 1, envs)
    return {
        **inputs,
        **({"task": ArraySpec((1, envs), torch.int64)} if network.spec.tasks else {}),
        "first": ArraySpec((config.length + 1, envs), torch.bool),
        "state": ArraySpec((1, envs, network.state_size), torch.float32),
        "action": ArraySpec((*steps, network.spec.actions.size), inputs["last_action"].dtype),
        "log_prob": ArraySpec(steps, torch.float32),
        "reward": ArraySpec(steps, torch.float32),
        "terminal": ArraySpec(steps, torch.bool),
        "final_value": ArraySpec(steps, torch.float32),  # V(final observation) at a time limit
        **episode_layout(steps, network.spec.info_bytes),
    }


class ImpalaActor(Actor):
    """Fills each chunk with one unroll from each environment."""

    def __init__(
        self, network: ActorCritic, config: ImpalaConfig, envs: EnvBatch, seed: int
    ) -> None:
        self._network, self._length, self._envs = network, config.length, envs
        self._rollout = Rollout(network, envs, self._value, seed)
        skips = config.skip_unchanged and suits(network.encoder)
        self._encode = StepEncoder(network.encoder) if skips else None
        self._splicer = _Splicer(unroll_layout(network, config, envs.count)) if envs.idles else None
        envs.handles_idle = True
        self._leaning = None
        if after := getattr(config, "explore_after", 0):  # a user's algorithm need not have it
            self._leaning = Leaning(after, envs.size, network.spec.actions)

    def _value(self, features: Tensor) -> Tensor:
        task = [torch.from_numpy(self._envs.tasks)] if self._network.spec.tasks else []
        return self._network.value.forward(features, *(x.to(features.device) for x in task))

    @torch.inference_mode()
    def fill(self, arrays: Arrays, order: Order = NO_ORDER) -> None:
        if self._encode:
            self._encode.forget()
        with self._network.encoder.using(self._encode), self._envs.isolation:
            if self._splicer is None:
                self._unroll(arrays)
                return
            while not self._splicer.take(arrays):
                self._unroll(self._splicer.played)
                self._splicer.add_played()

    def _unroll(self, arrays: Arrays) -> None:
        network, rollout, leaning = self._network, self._rollout, self._leaning
        rows = {name: array.numpy() for name, array in arrays.items()}
        if network.spec.tasks:
            rollout.rotate()
            rows["task"][0] = self._envs.tasks
            if leaning:
                leaning.rotate(self._envs.count)
        offsets = leaning.offsets[: self._envs.count].to(rollout.device) if leaning else None
        all_logits = []
        for t in range(self._length):
            for name, array in rollout.now.items():
                rows[name][t] = array
            if t < len(rows["state"]):
                arrays["state"][t] = rollout.state
            logits = network.logits(rollout.features(), rollout.mask)
            all_logits.append(logits if offsets is None else logits + offsets)
            action = network.sample(all_logits[-1], rollout.generator).cpu().numpy()
            outcome, rows["final_value"][t] = rollout.step(action)

            rows["action"][t] = action
            rows["reward"][t] = outcome.reward
            rows["terminal"][t] = outcome.terminal
            record_episodes(rows, t, outcome)
            if outcome.idle is not None:
                rows["idle"][t] = outcome.idle
        for name, array in rollout.now.items():
            rows[name][-1] = array
        actions = arrays["action"].to(rollout.device)
        arrays["log_prob"].copy_(network.distribution.log_prob(torch.stack(all_logits), actions))
        if leaning:
            leaning.update(arrays["reward"], rollout.generator)

    def state_dict(self) -> dict[str, Any]:
        leaning = {"leaning": self._leaning.state_dict()} if self._leaning else {}
        return self._rollout.state_dict() | leaning

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rollout.load_state_dict(state)
        if self._leaning and "leaning" in state:
            self._leaning.load_state_dict(state["leaning"])


class _Splicer:
    """Makes whole unrolls of real steps, where a vector environment spends steps on resets.

    The slots then advance at different rates, so a chunk takes the unrolls that are ready first.
    """

    def __init__(self, layout: Layout) -> None:
        self._length, envs = steps = layout["reward"].shape
        states = ArraySpec((*steps, layout["state"].shape[-1]), torch.float32)
        self.played = allocate(layout | {"state": states, "idle": ArraySpec(steps, torch.bool)})
        self._rows = {name: self.played[name].numpy()[: self._length] for name in layout}
        self._steps = [{name: x[:0, 0] for name, x in self._rows.items()} for _ in range(envs)]
        self._ready: deque[dict[str, np.ndarray]] = deque()

    def add_played(self) -> None:
        for slot, real in enumerate(~self.played["idle"].numpy().T):
            steps = {
                name: np.concatenate([earlier, self._rows[name][real, slot]])
                for name, earlier in self._steps[slot].items()
            }
            if len(steps["reward"]) > self._length:  # an unroll ends with the next step's inputs
                self._ready.append(steps)
                steps = {name: x[self._length :] for name, x in steps.items()}
            self._steps[slot] = steps

    def take(self, arrays: Arrays) -> bool:
        """Fill a chunk, if enough unrolls are ready."""
        if len(self._ready) < len(self._steps):
            return False
        unrolls = [self._ready.popleft() for _ in self._steps]
        for name, array in arrays.items():
            np.stack([unroll[name][: len(array)] for unroll in unrolls], 1, out=array.numpy())
        return True
