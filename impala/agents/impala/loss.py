"""The IMPALA loss of one batch of unrolls, and the metrics that describe it."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softshrink

from impala.agents.impala.balance import TaskBalance
from impala.agents.impala.config import ImpalaConfig
from impala.core.arrays import Arrays
from impala.maths.vtrace import targets_and_advantages
from impala.networks.actor_critic import ActorCritic

_PPO_CLIP = 0.2  # what `clip_fraction` counts where --ratio_clip is off


@dataclass
class LossTerms:
    """The usual loss and all that it was computed from. A user's `--loss` gets this.

    Tensors are [T, B, ...]. In `batch`, the network's inputs have one more row, for the
    observation after the last action.
    """

    total: Tensor  # the usual loss, summed over time and batch as in the paper
    network: ActorCritic
    batch: Arrays
    features: Tensor  # the input of the heads
    last_features: Tensor  # [B, F], of the observation after the last action
    logits: Tensor
    values: Tensor
    log_probs: Tensor  # of the actions taken, under the learner's policy
    entropy: Tensor
    log_rhos: Tensor  # log π - log μ, without gradients, as are all below
    value_targets: Tensor  # V-trace's vs
    advantages: Tensor  # before normalisation and importance weights
    policy_weights: Tensor  # the policy loss is -policy_weights * log_probs
    value_errors: Tensor  # the baseline loss is half their square
    logged: dict[str, Tensor] = field(default_factory=dict)
    rho_bar: float = 1.0

    @property
    def next_features(self) -> Tensor:
        """The features after each action. Where `batch["first"][1:]`, they are a new episode's."""
        return torch.cat([self.features[1:], self.last_features[None]])

    @property
    def vs(self) -> Tensor:
        return self.value_targets

    @property
    def pg_advantages(self) -> Tensor:
        """The advantages with their importance weights, as `impala.vtrace` returns them."""
        return self.log_rhos.exp().clamp(max=self.rho_bar) * self.advantages

    def log(self, name: str, value: Tensor | float) -> None:
        """Put the mean of `value` into the progress rows under `name`."""
        self.logged[name] = torch.as_tensor(value, device=self.total.device).detach().float().mean()

    def per_step(self) -> list[Tensor]:
        """What `loss_metrics` needs."""
        rows = (self.policy_weights, self.log_probs, self.value_errors, self.entropy)
        return [x.detach() for x in (*rows, self.values, self.value_targets, self.log_rhos)]


def impala_loss(
    network: ActorCritic,
    batch: Arrays,
    config: ImpalaConfig,
    bf16: bool = False,
    balance: TaskBalance | None = None,
    clip: bool = True,
) -> LossTerms:
    """The policy gradient, baseline and entropy terms of Espeholt et al. 2018.

    `--ratio_clip` counts from the batch's `proximal_log_prob`, or without that from the actor's.
    """
    first, task, mask = batch["first"], batch.get("task"), batch.get("action_mask")
    inputs = {name: batch[name] for name in network.input_layout()}
    with torch.autocast(first.device.type, torch.bfloat16, enabled=bf16):
        all_features, _ = network.unroll(inputs, first, batch["state"][0])
    # The heads stay in float32: bfloat16 would round away small differences in value.
    all_features = all_features.float()
    features = all_features[:-1]
    logits = network.logits(features, None if mask is None else mask[:-1])
    all_values = network.value(all_features, task)
    values = all_values[:-1]
    log_probs, entropy = network.distribution.log_prob_and_entropy(logits, batch["action"])

    log_rhos = log_probs.detach() - batch["log_prob"]
    rewards = batch["reward"].clamp(-1, 1) if config.clip_rewards else batch["reward"]
    # A time limit cuts the trace like any other end, but what lay ahead still counts.
    rewards = rewards.add(batch["final_value"], alpha=config.gamma)
    discounts = config.gamma * ~(batch["terminal"] | first[1:])
    targets, advantages = targets_and_advantages(
        log_rhos, discounts, rewards, values, all_values[-1],
        config.vtrace_lambda, config.rho_bar, config.c_bar,
    )  # fmt: skip

    spread = network.value.spread_of(task)
    unit = spread if balance is None else spread / balance(task)
    rhos = log_rhos.exp()
    weights = _policy_weights(advantages / unit, rhos, config)
    if clip and config.ratio_clip:
        # Without this guard, replay pushes the same actions again and again until entropy is gone.
        proximal = batch.get("proximal_log_prob")
        ratios = rhos if proximal is None else (log_probs.detach() - proximal).exp()
        weights = weights * ((ratios - 1) * weights.sign() <= config.ratio_clip)
    errors = (values - targets) / spread
    gains = (weights * log_probs).add(entropy, alpha=config.entropy_cost)
    if config.bound_cost and (reals := len(network.spec.actions.low)):
        # Beyond a bound every sample is clipped to the same action, so nothing leads a mean back.
        means = logits[..., -2 * reals : -reals]
        gains = gains.sub(softshrink(means, 1.0).square().sum(-1), alpha=config.bound_cost)
    total = (errors * errors).mul(0.5 * config.baseline_cost).sub(gains).sum()
    return LossTerms(
        total, network, batch, features, all_features[-1], logits, values, log_probs, entropy,
        log_rhos, targets, advantages, weights, errors.detach(), rho_bar=config.rho_bar,
    )  # fmt: skip


def _policy_weights(advantages: Tensor, rhos: Tensor, config: ImpalaConfig) -> Tensor:
    if config.normalize_advantages and advantages.numel() > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
    return rhos.clamp(max=config.rho_bar) * advantages


@np.errstate(all="ignore")  # the learner reports what is not finite
def loss_metrics(per_step: np.ndarray, config: ImpalaConfig) -> dict[str, float]:
    """Means for the logs, from `LossTerms.per_step`. The host computes them, to spare a GPU."""
    weights, log_probs, errors, entropy, values, targets, log_rhos = per_step.astype(np.float64)
    changes = np.expm1(log_rhos.clip(max=20))
    rows = {
        "policy_loss": -weights * log_probs,
        "baseline_loss": 0.5 * errors**2,
        "entropy": entropy,
        "value": values,
        "abs_log_rho": np.abs(log_rhos),
        "approx_kl": changes - log_rhos.clip(max=20),  # Schulman's estimator of KL(μ, π)
        "clip_fraction": np.abs(changes) > (config.ratio_clip or _PPO_CLIP),
    }
    metrics = dict(zip(rows, np.mean(list(rows.values()), 1).tolist(), strict=True))
    # With targets that hardly differ the ratio has no bound, and would swamp the row's mean.
    unexplained = (targets - values).var() / (targets.var() + 1e-30)
    return metrics | {"explained_variance": max(-1.0, 1 - float(unexplained))}
