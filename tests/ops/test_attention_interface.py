"""OneRing, and how the attention ops meet their callers and torch."""

import numpy as np
import pytest
import torch

from meshattn import ops
from tests.ops.attention_cases import grid_ring, random_inputs


def test_a_ring_lists_each_neighbour_once_and_the_vertex_itself():
    faces = [[0, 1, 2], [2, 1, 3], [2, 1, 0], [3, 3, 1]]
    for form in (faces, np.array(faces, dtype=np.uint32)[::-1], torch.tensor(faces, dtype=torch.int32)):
        ring = ops.OneRing.from_faces(form, 5)
        lists = [entries.tolist() for entries in ring.neighbours.split(ring.offsets.diff().tolist())]
        assert lists == [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3], [1, 2, 3], [4]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[0.0, 1, 2]],), TypeError, "faces must hold integers"),
        (([[0, 1, 2, 3]],), ValueError, r"faces must have shape \(F, 3\)"),
        (([[0, 1, -1]],), ValueError, "faces must hold indices in"),
        (([[0, 1, 2]], 2), ValueError, r"faces must hold indices in \[0, 2\)"),
        (([[0, 1, 2]], 3.0), TypeError, "vertex_count must be an integer"),
    ],
)
def test_bad_faces(arguments, error, message):
    with pytest.raises(error, match=message):
        ops.OneRing.from_faces(*arguments)


def test_errors_name_the_argument():
    ring = grid_ring(2, 3)
    keys, values, b1, w2, b2, w3 = random_inputs((2, 6), 5)
    for change, error, message in [
        ({"keys": keys.numpy()}, TypeError, "keys must be a tensor"),
        ({"keys": keys[0]}, ValueError, r"keys must have shape \(B, V, H\)"),
        ({"values": values[:, :5]}, ValueError, r"values must have shape \(B=2, V=6, C\)"),
        ({"values": values.double()}, TypeError, r"values must be torch\.float32 like keys"),
        ({"mlp": (b1, w2, b2)}, TypeError, "mlp must be the four tensors"),
        ({"mlp": (b1, w2, None, w3)}, TypeError, "mlp's b2 must be a tensor"),
        ({"mlp": (b1, w2, b2, w3.T)}, ValueError, r"mlp's w3 must have shape \(H2=16, C=5\)"),
        ({"mlp": random_inputs((), 5, (16, 257))[2:]}, ValueError, "hidden widths must be from 1 to 256"),
        ({"ring": tuple(ring)}, TypeError, "ring must be a OneRing"),
        ({"ring": grid_ring(2, 2)}, ValueError, "ring has 4 vertices, but keys has 6"),
        ({"ring": ring.to("meta")}, ValueError, r"ring\.offsets must be on cpu"),
        ({"ring": ring._replace(neighbours=None)}, TypeError, r"ring\.neighbours must be a tensor"),
        (
            {"ring": ring._replace(offsets=ring.offsets.int())},
            TypeError,
            r"ring\.offsets must be torch\.int64",
        ),
    ]:
        with pytest.raises(error, match=message):
            ops.ring_attention(
                **{"keys": keys, "values": values, "ring": ring, "mlp": (b1, w2, b2, w3)} | change
            )
    with pytest.raises(ValueError, match=r"keys must have shape \(B, T, V, H\)"):
        ops.temporal_attention(keys, values, (b1, w2, b2, w3))


@pytest.mark.parametrize("rows", [(2, 6), (2, 3, 2)], ids=["ring", "temporal"])
def test_opcheck(rows):
    inputs = [tensor.requires_grad_() for tensor in random_inputs(rows, 3, (5, 7))]
    ring = grid_ring(2, 3) if len(rows) == 2 else (None, None)
    torch.library.opcheck(torch.ops.meshattn.edge_attention.default, (*inputs, *ring))
