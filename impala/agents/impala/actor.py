"""The IMPALA actor: plays its environments with one forward pass a step, and records unrolls."""

from typing import Any

import torch
from torch import Tensor

from impala.agents.impala.config import ImpalaConfig
from impala.arrays import Arrays, ArraySpec, Layout, copy_arrays, episode_layout
from impala.envs.batch import EnvBatch, Outcome
from impala.networks.actor_critic import ActorCritic


def unroll_layout(network: ActorCritic, config: ImpalaConfig, envs: int) -> Layout:
    """The network's inputs have one row more than there are steps; it opens the next unroll too."""
    steps = (config.length, envs)
    inputs = network.input_layout(config.length + 1, envs)
    return {
        **inputs,
        "first": ArraySpec((config.length + 1, envs), torch.bool),
        "state": ArraySpec((1, envs, network.state_size), torch.float32),
        "action": ArraySpec((*steps, network.spec.actions.size), inputs["last_action"].dtype),
        "log_prob": ArraySpec(steps, torch.float32),
        "reward": ArraySpec(steps, torch.float32),
        "terminal": ArraySpec(steps, torch.bool),
        "final_value": ArraySpec(steps, torch.float32),  # V(final observation) at a time limit
        **episode_layout(steps),
    }


class ImpalaActor:
    def __init__(
        self, network: ActorCritic, config: ImpalaConfig, envs: EnvBatch, seed: int
    ) -> None:
        self._network, self._length, self._envs = network, config.length, envs
        self._device = network.policy.weight.device
        self._generator = torch.Generator().manual_seed(seed)
        count = len(envs.envs)
        # The inputs of the next step. The observations are views that the environments write to.
        self._inputs = network.blank_inputs(count)
        self._inputs |= {name: torch.from_numpy(x) for name, x in envs.observations.items()}
        self._inputs["first"] = torch.ones(count, dtype=torch.bool)
        self._state = network.initial_state(count)

    @torch.inference_mode()
    def fill(self, arrays: Arrays) -> None:
        network = self._network
        # NumPy copies small arrays several times faster than PyTorch.
        rows = {name: array.numpy() for name, array in arrays.items()}
        now = {name: array.numpy() for name, array in self._inputs.items()}
        arrays["state"][0] = self._state
        rows["final_value"][:] = 0
        all_logits = []
        for t in range(self._length):
            for name, array in now.items():
                rows[name][t] = array
            features, self._state = network.step(self._on_device(self._inputs), self._state)
            all_logits.append(network.logits(features))
            action = network.distribution.sample(all_logits[-1], self._generator).cpu().numpy()
            outcome = self._envs.step(action)

            rows["action"][t] = now["last_action"][:] = action
            rows["reward"][t] = now["last_reward"][:] = outcome.reward
            rows["terminal"][t] = outcome.terminal
            rows["episode_return"][t] = outcome.episode_return
            rows["episode_length"][t] = outcome.episode_length
            now["first"][:] = ended = outcome.ended
            if ended.any():
                if outcome.cut_short.any():
                    arrays["final_value"][t] = self._final_values(outcome)
                now["last_action"][ended] = now["last_reward"][ended] = 0
                self._state = self._state * ~self._inputs["first"].to(self._device).unsqueeze(1)
        for name, array in now.items():
            rows[name][-1] = array
        actions = arrays["action"].to(self._device)
        arrays["log_prob"].copy_(network.distribution.log_prob(torch.stack(all_logits), actions))

    def _on_device(self, inputs: Arrays) -> Arrays:
        if self._device.type == "cpu":
            return inputs
        return {name: array.to(self._device) for name, array in inputs.items()}

    def _final_values(self, outcome: Outcome) -> Tensor:
        finals = {name: torch.from_numpy(x) for name, x in self._envs.final_observations.items()}
        features, _ = self._network.step(self._on_device(self._inputs | finals), self._state)
        return torch.where(
            torch.from_numpy(outcome.cut_short), self._network.value(features).cpu(), 0
        )

    def state_dict(self) -> dict[str, Any]:
        names = ("last_action", "last_reward", "first")
        return {
            "inputs": {name: self._inputs[name].clone() for name in names},
            "state": self._state.cpu(),
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        copy_arrays({name: self._inputs[name] for name in state["inputs"]}, state["inputs"])
        self._state = state["state"].to(self._device)
        self._generator.set_state(state["generator"])
