"""IMPALA's defaults for continuous control. docs/impala.md has the reasons."""

import math
from typing import Any

from impala.agents.sizes import batch_scale

CONTROL_DEFAULTS: dict[str, Any] = {
    "mlp_activation": "relu",
    "mlp_layer_norm": True,
    "separate_value": lambda run: not (run["lstm"] or run["torso"]),
    "length": 64,
    "batch_size": lambda run: 4 * batch_scale(run),
    "gamma": 0.995,
    "vtrace_lambda": 1.0,
    "entropy_cost": 0.0,
    "bound_cost": 0.01,
    "replay_ratio": 9.0,
    "ratio_clip": 0.2,
    "clip_from": "actor",
    "optimizer": "adam",
    "lr": lambda run: round(1e-3 * math.sqrt(batch_scale(run)), 5),
    "lr_decay_steps": 25_000,
    "lr_floor": 0.0625,
    "max_grad_norm": 100.0,
}
