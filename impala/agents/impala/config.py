"""IMPALA's settings. configs/paper.yaml turns off every departure from the paper."""

from dataclasses import dataclass
from typing import Any

from impala.settings.fields import setting

_RMSPROP = ("optimizer", "rmsprop")


def _half_of_the_environments(run: dict[str, Any]) -> int:
    """Holds the policy lag at about two fresh updates, however many actors there are."""
    return max(8, int(run["actors"] * run["envs_per_actor"]) // 2)


def _replay_batches(run: dict[str, Any]) -> int:
    """Recent Atari frames are too alike. But a deterministic run's checkpoints hold them all."""
    if run["atari"] and not run["deterministic"]:
        return max(16, 1024 // int(run["batch_size"]))
    return 16


@dataclass(frozen=True)
class ImpalaConfig:
    """IMPALA"""

    length: int = setting(16, "Steps in an unroll.", low=1)
    batch_size: int = setting(
        None, "Unrolls in an update. The default is half of all environments, and at least 8.",
        low=1, derive=_half_of_the_environments,
    )  # fmt: skip
    gamma: float = setting(0.99, "Discount for each step.", low=0, high=1)
    vtrace_lambda: float = setting(
        0.9, "V-trace's λ.", low=0, high=1, aliases=("lambda", "lambda_")
    )
    rho_bar: float = setting(1.0, "Cap on the importance weights.", above=0)
    c_bar: float = setting(1.0, "Cap on the trace coefficients.", above=0)
    entropy_cost: float = setting(0.0015, "Weight of the entropy bonus.", low=0)
    baseline_cost: float = setting(0.5, "Weight of the value loss.", low=0)
    clip_rewards: bool = setting(False, "Learn from rewards clipped to ±1.", atari=True)
    normalize_values: bool = setting(
        True, "Learn values in units of the returns' running spread (PopArt).", atari=False
    )
    normalize_advantages: bool = setting(False, "Standardise the advantages of each batch.")
    replay_ratio: float = setting(1.0, "Updates on recent unrolls for each fresh one.", low=0)
    replay_batches: int = setting(
        16, "How many batches back a replayed unroll may be. On Atari, unless deterministic, "
        "the default is enough for 1,024 unrolls.",
        low=1, derive=_replay_batches,
    )  # fmt: skip
    ratio_clip: float = setting(
        0.3, "No policy gradient once π/μ has moved this far from 1 in its direction; 0 is off.",
        low=0,
    )  # fmt: skip
    optimizer: str = setting(
        "muon", "Giving decay, momentum or epsilon alone selects rmsprop.",
        choices=("muon", "adam", "rmsprop"),
    )  # fmt: skip
    lr: float = setting(7e-4, "Learning rate. 0 also freezes the running statistics.", low=0)
    lr_schedule: str = setting(
        "inverse_sqrt",
        "linear reaches 0 at total_steps. inverse_sqrt divides lr by "
        "√(1 + step / lr_decay_steps), at most by 4.",
        choices=("constant", "linear", "inverse_sqrt"),
    )  # fmt: skip
    lr_decay_steps: int = setting(
        100_000, "See lr_schedule.", low=1, needs=("lr_schedule", "inverse_sqrt")
    )
    decay: float = setting(0.99, "RMSProp's moving average.", low=0, high=1, needs=_RMSPROP)
    momentum: float = setting(0.0, "RMSProp's momentum.", low=0, high=1, needs=_RMSPROP)
    epsilon: float = setting(0.01, "RMSProp's ε, inside the square root.", above=0, needs=_RMSPROP)
    max_grad_norm: float = setting(40.0, "Clip on the summed loss's gradient; 0 is off.", low=0)
    bf16: bool = setting(
        True, "Run the learner's forward pass in bfloat16 where the GPU has it.",
        inherited=False, needs=("cuda", True),
    )  # fmt: skip
    compile: bool = setting(
        False, "Compile the learner's encoder with torch.compile.",
        inherited=False, needs=("cuda", True),
    )  # fmt: skip
    skip_unchanged: bool = setting(
        True, "On a CPU, run the convolutions of shallow and nature only where the image has "
        "changed. The results are the same up to rounding.",
        inherited=False,
    )  # fmt: skip
