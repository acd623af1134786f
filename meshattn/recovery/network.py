"""What the recovery networks have in common."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from meshattn.body import Body
from meshattn.body.prior import PosePrior
from meshattn.nn import SetAbstraction

# Levels of the body's hierarchy, with 1,723, 431, 108 and 27 vertices.
OUTPUT_LEVEL, MIDDLE_LEVEL, COARSE_LEVEL, SEED_LEVEL = 1, 3, 4, 5


@dataclass(frozen=True)
class NetworkConfig:
    points: int = 2500
    window: int = 5


class Votes(NamedTuple):
    point_ids: Tensor  # (B, T, M): the points that voted
    shares: Tensor  # (B, T, M, 109): each one's share for every coarse vertex, and last for "not body"


class Prediction(NamedTuple):
    """Positions are (B, T, V_level, 3), in the clouds' frame."""

    vertices: Tensor  # at OUTPUT_LEVEL
    stages: list[tuple[int, Tensor]]  # the earlier estimates, each with its level
    votes: Votes | None = None

    def meshes(self) -> list[tuple[int, Tensor]]:
        return [*self.stages, (OUTPUT_LEVEL, self.vertices)]


class Network(nn.Module):
    """Clouds (B, T, N, 3) to a Prediction. They are in metres in the camera's frame, in random point order.

    The prior of the poses that it was trained on travels with its weights, for the fit that follows it.
    """

    name: ClassVar[str]
    blocks_worth_compiling: ClassVar[tuple[type[nn.Module], ...]] = (SetAbstraction,)

    def __init__(self, body: Body, config: NetworkConfig) -> None:
        super().__init__()
        self.body, self.config, self.pose_prior = body, config, PosePrior()

    def full_meshes(self, meshes: Tensor) -> Tensor:
        """Its output (..., 1723, 3), up-sampled to all of the body's vertices."""
        return self.body.hierarchy.upsample(meshes, OUTPUT_LEVEL)

    def compile_blocks(self) -> None:
        """Speed up training. The whole network would be compiled again for every length of window."""
        for block in self.modules():
            if isinstance(block, self.blocks_worth_compiling):
                block.compile(dynamic=False)
