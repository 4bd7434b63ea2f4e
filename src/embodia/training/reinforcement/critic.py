"""This module holds PPO's critic."""

from torch import Tensor, nn

from embodia.policies import Unit

_WIDTH = 256


class Critic(nn.Module):
    """The critic predicts the discounted reward that is still to come, from the policy's hidden values.

    It thus knows the pictures, the state and the task, and needs nothing from the simulator.
    """

    def __init__(self, feature_size: int) -> None:
        super().__init__()
        output = nn.Linear(_WIDTH, 1)
        # A random start would give advantages to episodes in which nothing was earned.
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        self.layers = nn.Sequential(
            nn.LayerNorm(feature_size),
            nn.Linear(feature_size, _WIDTH),
            nn.SiLU(),
            nn.Linear(_WIDTH, _WIDTH),
            nn.SiLU(),
            output,
        )

    def forward(self, features: Tensor) -> Tensor:
        """Map [decisions, feature_size] to [decisions]."""
        return self.layers(features).sum(1)  # FSDP2 would warn of a view, which `squeeze` gives

    def unit(self) -> Unit:
        """Return the critic as a unit that trains in fp32."""
        return Unit(self, blocks=[], trains=True, in_full_precision=[self])
