"""V-trace (Espeholt et al. 2018, section 4)."""

from typing import NamedTuple

import torch
from torch import Tensor


class VTrace(NamedTuple):
    vs: Tensor
    pg_advantages: Tensor


def vtrace(
    log_rhos: Tensor,
    discounts: Tensor,
    rewards: Tensor,
    values: Tensor,
    bootstrap_value: Tensor,
    lambda_: float = 1.0,
    rho_bar: float = 1.0,
    c_bar: float = 1.0,
    pg_rho_bar: float = 1.0,
) -> VTrace:
    """Value targets and policy-gradient advantages, both [T, B] and without gradients.

    Args:
        log_rhos: [T, B], log π(a|x) - log μ(a|x) of the actions taken.
        discounts: [T, B], γ, or 0 where the step ended an episode.
        rewards: [T, B], received for each action.
        values: [T, B], V(x) before each action.
        bootstrap_value: [B], V(x) after the last action.
        lambda_: shortens the traces, as in TD(λ); it also applies to the advantages.
        rho_bar, c_bar, pg_rho_bar: caps on the importance weights of the temporal
            differences, the traces and the policy gradient.
    """
    vs, advantages = targets_and_advantages(
        log_rhos, discounts, rewards, values, bootstrap_value, lambda_, rho_bar, c_bar
    )
    return VTrace(vs, log_rhos.detach().exp().clamp(max=pg_rho_bar) * advantages)


@torch.no_grad()
def targets_and_advantages(
    log_rhos: Tensor,
    discounts: Tensor,
    rewards: Tensor,
    values: Tensor,
    bootstrap_value: Tensor,
    lambda_: float,
    rho_bar: float,
    c_bar: float,
) -> tuple[Tensor, Tensor]:
    """As `vtrace`, but the advantages do not carry their importance weight yet."""
    shapes = [tuple(tensor.shape) for tensor in (log_rhos, discounts, rewards, values)]
    if len(set(shapes)) != 1 or values.dim() < 1 or bootstrap_value.shape != values.shape[1:]:
        raise ValueError(
            "vtrace needs log_rhos, discounts, rewards and values of one shape [T, B] and a "
            f"bootstrap_value of shape [B]; got {shapes} and {tuple(bootstrap_value.shape)}"
        )
    rhos = log_rhos.exp()
    next_values = torch.cat([values[1:], bootstrap_value[None]])
    td_errors = rewards + discounts * next_values - values
    deltas = rhos.clamp(max=rho_bar) * td_errors
    decays = discounts * lambda_ * rhos.clamp(max=c_bar)

    corrections = [torch.zeros_like(bootstrap_value)]  # vs - V, from the end backwards
    for t in reversed(range(len(values))):
        corrections.append(torch.addcmul(deltas[t], decays[t], corrections[-1]))
    correction = torch.stack(corrections[::-1])
    return values + correction[:-1], td_errors + discounts * lambda_ * correction[1:]
