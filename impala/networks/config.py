"""The settings that shape a network."""

from dataclasses import dataclass

from impala.envs.config import OFF_ATARI, count_games
from impala.envs.spaces import EnvSpec
from impala.settings.fields import setting

_LSTM = ("lstm", True)


@dataclass(frozen=True)
class NetworkConfig:
    """Network"""

    network: str | None = setting(
        None, "The torso. For images the default is smooth (for the Q-learners shallow, for ES "
        "elu), and otherwise mlp.",
        choices=("smooth", "shallow", "nature", "resnet", "slim", "elu", "mlp"), fixed=True,
        needs=("torso", None),
    )  # fmt: skip
    torso: str | None = setting(
        None, "Your own torso instead, as module:Class.", fixed=True, code_suffix=""
    )
    lstm: bool = setting(
        False, "Add an LSTM, which also sees the last action and reward.", fixed=True
    )
    normalize_observations: bool = setting(
        True, "Standardise each input by its running statistics.", fixed=True
    )
    keep_background: bool = setting(
        False, "With several tasks, a normalised image keeps what sets its task's background "
        "apart. It is on by default for several Atari games.",
        fixed=True, released=False, derive=lambda run: count_games(run) > 1,
    )  # fmt: skip
    normalize_features: bool = setting(
        True,
        "Centre the input and layer-normalise the output of the dense layer of an image torso.",
        fixed=True,
    )  # fmt: skip

    lstm_units: int = setting(256, "The LSTM's size.", low=1, high=8192, fixed=True, needs=_LSTM)
    lstm_skip: bool = setting(
        False, "The heads see the torso's features beside the LSTM's.", fixed=True, needs=_LSTM
    )
    mlp_units: tuple[int, ...] = setting(
        (128, 128), "The sizes of the MLP's layers.", low=1, high=8192, fixed=True, needs=OFF_ATARI
    )
    mlp_activation: str = setting(
        "tanh", "The MLP's activation.", choices=("tanh", "relu"), fixed=True, needs=OFF_ATARI
    )
    mlp_layer_norm: bool = setting(
        False, "Layer-normalise each of the MLP's layers before its activation.",
        fixed=True, needs=OFF_ATARI, released=False,
    )  # fmt: skip

    def name_for(self, spec: EnvSpec, for_images: str = "shallow") -> str | None:
        """The torso that `network` comes to on these spaces; None for a user's own."""
        if self.network or self.torso:
            return self.network
        return for_images if any(part.kind == "image" for part in spec.parts) else "mlp"
