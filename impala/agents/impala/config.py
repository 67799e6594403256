"""IMPALA's settings. configs/paper.yaml turns off every departure from the paper."""

import math
from dataclasses import dataclass
from typing import Any

from impala.agents.optimizer_step import OPTIMIZERS, check_optimizer_kwargs
from impala.agents.sizes import batch_scale
from impala.envs.config import count_games
from impala.settings.fields import setting

_RMSPROP = ("optimizer", "rmsprop")
LONG_RUN_STEPS = 1_250_000
_ANNEALED = ("entropy_cost", "lr", "lr_schedule", "lr_decay_steps", "lr_floor")
_FEW_GAMES = 3
_SMALL_NETWORKS = (None, "smooth", "shallow", "mlp")


def _scale(run: dict[str, Any]) -> int:
    """Each of a few games gets a whole batch. With many, that would leave too few updates."""
    return max(batch_scale(run), min(count_games(run), _FEW_GAMES))


def _changes_late(run: dict[str, Any], *names: str) -> bool:
    """Whether these change in a long run. A user's value is kept, and their code may rely on one.

    Only a setting that is declared before them can ask, since `run` then has them only if given.
    """
    is_users = run.keys() & names or run.get("loss") or run["algorithm"] != "impala"
    return run["atari"] and count_games(run) == 1 and not is_users


def _count_envs(run: dict[str, Any]) -> int:
    return max(1, int(run["actors"])) * int(run["envs_per_actor"])


def _resume_warmup(run: dict[str, Any]) -> int:
    """After a resume all games show their opening, and Muon's full steps would unlearn the rest."""
    needed = run["atari"] and run["optimizer"] == "muon" and not run["deterministic"]
    return 1000 * _count_envs(run) if needed else 0


def _replay_ratio(run: dict[str, Any]) -> float:
    """Many environments act on older weights, and more replay makes up for that."""
    for_images = 3.0 if run["cuda"] else 2.0 if _count_envs(run) > 32 * _scale(run) else 1.0
    # Asking about images opens the environment, so that comes last.
    return for_images if for_images > 1 and run["images"] else 1.0


def _replay_batches(run: dict[str, Any]) -> int:
    """Recent Atari frames are too alike, so replay reaches far, unless checkpoints must hold it."""
    if run["atari"] and not run["deterministic"]:
        return max(16, 1024 * _scale(run) // int(run["batch_size"]))
    return 16


def _gains_from_bf16(run: dict[str, Any]) -> bool:
    """On a CPU, `slim` is the one network whose scores in bfloat16 have been measured."""
    if run["cuda"]:
        return run["network"] not in _SMALL_NETWORKS or bool(run["torso"])
    return run["network"] == "slim" and not run["torso"]


def _only_built_in_parts(run: dict[str, Any]) -> bool:
    """A graph would silently freeze any Python logic in a user's code."""
    return not (run["torso"] or run["loss"] or run["compile"]) and run["optimizer"] in OPTIMIZERS


@dataclass(frozen=True)
class ImpalaConfig:
    """IMPALA"""

    length: int = setting(16, "Steps in an unroll.", low=1)
    batch_growth: int = setting(
        1, "The batch doubles after 1.25M steps, and again whenever the steps have doubled, "
        "until it is this many times as large. Replay grows with it. On a single Atari game the "
        "default is 4, unless you give batch_size or loss.",
        low=1, high=64, released=1, derive=lambda run: 4 if _changes_late(run, "batch_size") else 1,
    )  # fmt: skip
    batch_size: int = setting(
        None, "Unrolls in an update. The default is 8 for every 4 learner threads, or on a GPU "
        "for every 8 actors, and at least 8 for each of up to 3 games.",
        low=1, derive=lambda run: 8 * _scale(run), follows_machine=True,
    )  # fmt: skip
    gamma: float = setting(0.99, "Discount for each step.", low=0, high=1)
    vtrace_lambda: float = setting(
        0.9, "V-trace's λ.", low=0, high=1, aliases=("lambda", "lambda_")
    )
    rho_bar: float = setting(1.0, "Cap on the importance weights.", above=0)
    c_bar: float = setting(
        1.0, "Cap on the trace coefficients. Above 1, long unrolls can get huge targets.", above=0
    )
    anneal_after: int = setting(
        0, "The step at which lr and entropy_cost drop to a quarter; 0 is never. On a single Atari "
        "game the default is 5M, unless you give lr, its schedule, entropy_cost or loss.",
        low=0, released=0,
        derive=lambda run: 4 * LONG_RUN_STEPS if _changes_late(run, *_ANNEALED) else 0,
    )  # fmt: skip
    entropy_cost: float = setting(0.0015, "Weight of the entropy bonus.", low=0)
    explore_after: int = setting(
        0, "Once an environment has paid no reward for this many steps, its policy leans towards "
        "random discrete actions for a while; 0 is off. On Atari the default is 2,000.",
        low=0, released=0,
        derive=lambda run: 2000 if run["atari"] and not run["atari_continuous"] else 0,
    )  # fmt: skip
    baseline_cost: float = setting(0.5, "Weight of the value loss.", low=0, atari=1.0)
    bound_cost: float = setting(
        0.0, "Weight of the penalty on a continuous action's mean beyond its bounds.",
        low=0, released=0.0,
    )  # fmt: skip
    separate_value: bool = setting(
        False, "The value gets an MLP of its own. Not with images, an LSTM or your own torso.",
        fixed=True, released=False,
    )  # fmt: skip
    loss: str | None = setting(
        None, "Your own loss, as module:name. It is called with the usual loss's terms.",
        code_suffix="",
    )  # fmt: skip
    clip_rewards: bool = setting(False, "Learn from rewards clipped to ±1.", atari=True)
    normalize_values: bool = setting(
        True, "Learn values in units of the returns' running spread (PopArt). It is on by "
        "default, except on a single Atari game.",
        derive=lambda run: not run["atari"] or count_games(run) > 1,
    )  # fmt: skip
    normalize_advantages: bool = setting(False, "Standardise the advantages of each batch.")
    balance_tasks: bool = setting(
        False, "With several tasks, bring each one's advantages to the same running size. It is "
        "on by default for several Atari games.",
        released=False, derive=lambda run: count_games(run) > 1,
    )  # fmt: skip
    prediction_cost: float = setting(
        0.0, "Weight of the auxiliary loss that predicts coming features and rewards.", low=0
    )
    all_action_after: int = setting(
        0, "The step at which all_action_cost begins to count. On a single Atari game the default "
        "is 1.25M, unless you give all_action_cost or loss.",
        low=0, released=0,
        derive=lambda run: LONG_RUN_STEPS if _changes_late(run, "all_action_cost") else 0,
    )  # fmt: skip
    all_action_cost: float = setting(
        0.0, "Weight of a second policy gradient, from a learned advantage for every discrete "
        "action. It does nothing for continuous actions. With all_action_after the default is 0.5.",
        low=0, released=0.0, derive=lambda run: 0.5 if run["all_action_after"] else 0.0,
    )  # fmt: skip
    random_shift: int = setting(
        0, "The learner moves each image by up to this many pixels at random.", low=0, high=64
    )
    replay_ratio: float = setting(
        1.0, "Updates on recent unrolls for each fresh one. For images the default is 3 on a GPU, "
        "and 2 on a CPU with more than 4 environments for each unroll of the default batch.",
        low=0, derive=_replay_ratio, follows_machine=True,
    )  # fmt: skip
    replay_batches: int = setting(
        16, "How many batches back a replayed unroll may be. On Atari, unless deterministic, "
        "the default is enough for 128 batches of the default size.",
        low=1, derive=_replay_batches, follows_machine=True,
    )  # fmt: skip
    ratio_clip: float = setting(
        0.3, "No policy gradient once an action's probability has moved by this share in the "
        "gradient's direction; 0 is off.",
        low=0,
    )  # fmt: skip
    clip_from: str = setting(
        "learner", "Where ratio_clip counts from: the learner's policy when it first saw the "
        "unroll, or the actor's, as in PPO.",
        choices=("learner", "actor"), released="actor",
    )  # fmt: skip
    average_updates: int = setting(
        1, "Play with a running average of the weights over about this many updates; 1 is off. "
        "On Atari the default is 64, except with a torso of your own.",
        low=1, released=1, derive=lambda run: 64 if run["atari"] and not run.get("torso") else 1,
    )  # fmt: skip
    optimizer: str = setting(
        "muon", "Or any torch.optim.Optimizer, as module:Class. "
        "Giving decay, momentum or epsilon alone selects rmsprop.",
        choices=OPTIMIZERS, code_suffix="",
    )  # fmt: skip
    optimizer_kwargs: dict[str, Any] = setting(
        {}, "Keyword arguments for a module:Class optimiser."
    )
    lr: float = setting(
        7e-4, "Learning rate. 0 also freezes the running statistics. The default grows with the "
        "square root of the default batch.",
        low=0, derive=lambda run: round(7e-4 * math.sqrt(_scale(run)), 5),
        follows_machine=True,
    )  # fmt: skip
    lr_schedule: str = setting(
        "inverse_sqrt",
        "linear reaches 0 at total_steps. inverse_sqrt divides lr by "
        "√(1 + step / lr_decay_steps). Below a quarter it falls as 1 / step, down to lr_floor.",
        choices=("constant", "linear", "inverse_sqrt"),
    )  # fmt: skip
    lr_decay_steps: int = setting(
        100_000, "See lr_schedule. The default is 100,000 for each of up to 3 games.",
        low=1, needs=("lr_schedule", "inverse_sqrt"),
        derive=lambda run: 100_000 * min(count_games(run), _FEW_GAMES),
    )  # fmt: skip
    lr_floor: float = setting(
        0.25, "The share of lr at which inverse_sqrt stops falling. On a single Atari game the "
        "default is 0.0625.",
        low=0, high=1, needs=("lr_schedule", "inverse_sqrt"), released=0.25,
        derive=lambda run: 0.0625 if run["atari"] and count_games(run) == 1 else 0.25,
    )  # fmt: skip
    resume_warmup: int = setting(
        0, "After a resume, lr rises from 0 over this many steps, and the features' mean is held. "
        "On Atari with muon, unless deterministic, the default is 1,000 for each environment.",
        low=0, inherited=False, derive=_resume_warmup,
    )  # fmt: skip
    decay: float = setting(0.99, "RMSProp's moving average.", low=0, high=1, needs=_RMSPROP)
    momentum: float = setting(0.0, "RMSProp's momentum.", low=0, high=1, needs=_RMSPROP)
    epsilon: float = setting(0.01, "RMSProp's ε, inside the square root.", above=0, needs=_RMSPROP)
    max_grad_norm: float = setting(40.0, "Clip on the summed loss's gradient; 0 is off.", low=0)
    bf16: bool = setting(
        False, "Run the learner's forward pass in bfloat16, if its GPU or CPU has instructions for "
        "that. On a GPU it is on by default, except for smooth, shallow and mlp, which are too "
        "small to gain. On a CPU it is on by default for slim.",
        inherited=False, released=False, derive=_gains_from_bf16,
    )  # fmt: skip
    compile: bool = setting(
        False, "Compile the learner's encoder with torch.compile.",
        inherited=False, needs=("cuda", True),
    )  # fmt: skip
    cuda_graph: bool = setting(
        True, "Record an update's kernels once and replay them, which is several times faster. "
        "It is off by default with a torso, loss or optimiser of your own.",
        inherited=False, needs=("cuda", True), derive=_only_built_in_parts,
    )  # fmt: skip
    skip_unchanged: bool = setting(
        True, "On a CPU, run the convolutions of smooth, shallow and nature only where the image "
        "has changed. The results are the same up to rounding.",
        inherited=False,
    )  # fmt: skip

    def __post_init__(self) -> None:
        check_optimizer_kwargs(self.optimizer, self.optimizer_kwargs)
