"""Supervising a soft correspondence with landmarks."""

from collections.abc import Sequence

from torch import Tensor, nn

from meshattn import ops


class LandmarkLoss(nn.Module):
    """The mean squared distance from where a soft match sends each landmark to where it should be.

    `sigma` and `iterations` are those of `ops.project_landmarks`.
    """

    def __init__(self, sigma: float = 0.1, iterations: int = 3) -> None:
        super().__init__()
        self.sigma, self.iterations = sigma, iterations

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        y_positions: Tensor,
        landmarks: Tensor | Sequence[int],
        targets: Tensor,
        weights: Tensor | None = None,
    ) -> Tensor:
        """The loss over the whole batch.

        Args:
            x: (B, S, D), the source's embedded points.
            y: (B, T, D), the target's.
            y_positions: (B, T, C), where the target's points are.
            landmarks: (L,) or (B, L): indices into the source.
            targets: (B, L, C), the landmarks' true positions on the target. NaN marks a missing one.
            weights: (L,) or (B, L), for a weighted mean. If no landmark counts, the loss is 0.
        """
        projected = ops.project_landmarks(
            x, y, y_positions, landmarks, sigma=self.sigma, iterations=self.iterations
        )
        if targets.shape != projected.shape:
            raise ValueError(f"targets must have shape {tuple(projected.shape)}, got {tuple(targets.shape)}")
        is_known = ~targets.isnan().any(2)
        if weights is not None and weights.shape not in (is_known.shape, is_known.shape[1:]):
            shapes = f"{tuple(is_known.shape)}, got {tuple(weights.shape)}"
            raise ValueError(f"weights must have shape (L,) or (B, L) = {shapes}")
        weights = is_known if weights is None else weights * is_known
        misses = (projected - targets).where(is_known[..., None], 0).square().sum(2)
        total = weights.sum()
        return (weights * misses).sum() / total.where(total != 0, 1)
