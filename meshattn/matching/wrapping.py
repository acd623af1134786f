"""Drawing the fitted body onto the scan, vertex by vertex, where its shape space falls short."""

from collections.abc import Callable

import torch
from torch import Tensor

from meshattn.body import Body
from meshattn.geometry.tensors import edge_index
from meshattn.matching.contacts import Target, find_contacts

_BLUR_PASSES = (48, 24, 12, 12, 6, 6, 3, 3)
# Gaps say nothing of where along the surface a vertex belongs, so in these rounds the votes slide it there.
_SLIDING_ROUNDS, _SLIDE_PASSES, _SLIDE_SHARE = (1, 2), 16, 0.7
_FAR = 0.03  # metres


class Wrapper:
    def __init__(self, body: Body) -> None:
        self.body = body
        edges = edge_index(body.faces)
        rows, columns = torch.cat([edges, edges.flip(0)], 1)
        counts = rows.new_zeros(len(body.template)).index_add_(0, rows, torch.ones_like(rows))
        self._neighbours, self._starts = columns[rows.argsort(stable=True)], counts.cumsum(0) - counts

    def __call__(self, target: Target, vertices: Tensor, vote_misses: Callable[[Tensor], Tensor]) -> Tensor:
        """Each round moves the vertices by a local mean of their gaps, taken over less skin than before.

        `vote_misses` gives, for the body's vertices, how far (n, 3) the votes want them moved at the scan's.
        """
        for step, passes in enumerate(_BLUR_PASSES):
            ids, normals, gaps, _, trust = find_contacts(target, self.body, vertices)
            if step in _SLIDING_ROUNDS:
                misses = vote_misses(vertices)
                slides = misses - target.normals * torch.linalg.vecdot(misses, target.normals)[:, None]
                weights = 1 / (1 + (misses.norm(dim=1) / _FAR) ** 2)
                vertices = vertices + _SLIDE_SHARE * self.local_means(
                    ids[: len(slides)], slides, weights, _SLIDE_PASSES
                )
            weights = trust / (1 + (gaps / _FAR) ** 2)
            vertices = vertices + self.local_means(ids, gaps[:, None] * normals, weights, passes)
        return vertices

    def local_means(self, ids: Tensor, values: Tensor, weights: Tensor, passes: int) -> Tensor:
        """Values (N, C) at vertices (N,), spread over the body. They fade to zero where there are few."""
        weighted = torch.cat([weights[:, None] * values, weights[:, None]], 1)
        sums = weighted.new_zeros(len(self._starts), weighted.shape[1]).index_add_(0, ids, weighted)
        for _ in range(passes):
            sums = torch.nn.functional.embedding_bag(self._neighbours, sums, self._starts, mode="mean")
        return sums[:, :-1] / (sums[:, -1:] + 0.1)
