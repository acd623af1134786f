"""Voronoi cells along a graph's edges, on the device that holds the graph."""

import torch
from torch import Tensor

from meshattn.geometry.graphs import graph_of, nearest_seeds

_RELAXATIONS_PER_CHECK = 24


def find_nearest_seeds(edges: Tensor, lengths: Tensor, seeds: Tensor, node_count: int) -> Tensor:
    """Return each node's index into `seeds` by shortest path, or -1 if no seed is connected to it.

    `edges` (2, E) are undirected and distinct, and `lengths` (E,) are positive.
    """
    if not edges.is_cpu:
        return relax_nearest_seeds(edges, lengths, seeds, node_count)
    graph = graph_of(edges.T.numpy(), lengths.numpy(), node_count)
    return torch.from_numpy(nearest_seeds(graph, seeds.numpy(), is_symmetric=False))


def relax_nearest_seeds(edges: Tensor, lengths: Tensor, seeds: Tensor, node_count: int) -> Tensor:
    """Compute `find_nearest_seeds` by Bellman-Ford, with one host synchronization per 24 relaxations.

    A node's label is an int64 with its float32 distance in the high half and its seed in the low half, so one
    integer minimum updates both, in any order.
    """
    sources, destinations = torch.cat([edges, edges.flip(0)], 1)
    lengths = lengths.float().repeat(2)
    unreached_label = 0x7F800000_FFFFFFFF  # infinity, and seed -1
    labels = seeds.new_full((node_count,), unreached_label)
    labels.scatter_reduce_(0, seeds, torch.arange(len(seeds), device=seeds.device), "amin")
    offers = torch.empty_like(sources)
    offered_distances = offers.view(torch.float32)[1::2]

    def relax_edges() -> None:
        torch.index_select(labels, 0, sources, out=offers)
        offered_distances.add_(lengths)
        labels.scatter_reduce_(0, destinations, offers, "amin")

    while True:
        for _ in range(_RELAXATIONS_PER_CHECK - 1):
            relax_edges()
        previous_labels = labels.clone()
        relax_edges()
        if not (labels != previous_labels).any():
            return labels.view(torch.int32)[::2].long()
