"""The settings that shape a network."""

from dataclasses import dataclass

from impala.envs.spaces import EnvSpec
from impala.settings.fields import setting


@dataclass(frozen=True)
class NetworkConfig:
    """Network"""

    network: str | None = setting(
        None, "The torso. The default is shallow for images and mlp otherwise.",
        choices=("shallow", "nature", "resnet", "mlp"), fixed=True, needs=("torso", None),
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
    normalize_features: bool = setting(
        True,
        "Centre the input and layer-normalise the output of the dense layer of an image torso.",
        fixed=True,
    )  # fmt: skip

    def name_for(self, spec: EnvSpec) -> str | None:
        """The torso that `network` comes to on these spaces; None for a user's own."""
        if self.network or self.torso:
            return self.network
        return "shallow" if any(part.kind == "image" for part in spec.parts) else "mlp"
