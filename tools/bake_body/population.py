"""Adults drawn from Anny, in its own mesh and A-pose but with SMPL's joints and axes."""

from typing import NamedTuple

import numpy as np
import torch
import trimesh

from tools.bake_body.rig import HAND_MARKERS, joint_position_matrix, joint_weight_matrix

# Anny has z up and faces -y.
_TO_BODY_FRAME = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])

# Local change: (its own standard deviation, how far it follows one unit of fatness).
# Anny's weight slider alone spans only about four points of body mass index.
_LOCAL_CHANGES = {
    "measure-upperarm-length-incr": (0.25, 0),
    "measure-lowerarm-length-incr": (0.25, 0),
    "measure-upperleg-height-incr": (0.2, 0),
    "measure-lowerleg-height-incr": (0.2, 0),
    "measure-napetowaist-dist-incr": (0.25, 0),
    "measure-waisttohip-dist-incr": (0.25, 0),
    "measure-neck-height-incr": (0.3, 0),
    "measure-shoulder-dist-incr": (0.4, 0),
    "measure-neck-circ-incr": (0.3, 0.2),
    "measure-bust-circ-incr": (0.25, 0.1),
    "measure-underbust-circ-incr": (0.2, 0.15),
    "measure-waist-circ-incr": (0.35, 0.35),
    "measure-hips-circ-incr": (0.3, 0.15),
    "measure-thigh-circ-incr": (0.3, 0.1),
    "measure-knee-circ-incr": (0.2, 0.15),
    "measure-calf-circ-incr": (0.3, 0.1),
    "measure-upperarm-circ-incr": (0.3, 0.15),
    "l-upperarm-fat-incr": (0.3, 0.2),
    "l-lowerarm-fat-incr": (0.3, 0.2),
    "l-upperleg-fat-incr": (0.3, 0.1),
    "l-hand-scale-incr": (0.25, 0),
    "l-foot-scale-incr": (0.25, 0),
    "stomach-pregnant-incr": (0.18, 0.15),
    "buttocks-volume-incr": (0.4, 0.1),
    "torso-scale-depth-incr": (0.2, 0.15),
    "torso-scale-horiz-incr": (0.15, 0.08),
    "torso-vshape-incr": (0.25, 0),
    "hip-scale-depth-incr": (0.2, 0.1),
    "hip-scale-horiz-incr": (0.2, 0.05),
    "head-fat-incr": (0.2, 0.25),
    "head-scale-vert-incr": (0.2, 0),
    "head-scale-depth-incr": (0.2, 0),
    "head-scale-horiz-incr": (0.2, 0),
    "head-trans-forward": (0.25, 0),
}


class Population(NamedTuple):
    vertices: np.ndarray  # (N, V, 3)
    joints: np.ndarray  # (N, 24, 3)
    knuckles: np.ndarray  # (N, 2, 3): the bases of the left index and little fingers
    faces: np.ndarray  # (F, 3)
    weights: np.ndarray  # (V, 24)


def draw_population(count: int, random: np.random.Generator) -> Population:
    """`count` symmetric adults of both sexes, without eyes or tongue."""
    import anny  # Slow to import, and needed by nothing else.

    model = anny.Anny(
        topology="anny", local_changes="default", extrapolate_phenotypes=True, skinning_method="lbs"
    )
    phenotype, local_changes = _draw_sliders(count, random)
    coefficients = model.get_phenotype_blendshape_coefficients(
        **{name: torch.from_numpy(values) for name, values in phenotype.items()},
        local_changes={name: torch.from_numpy(values) for name, values in local_changes.items()},
    )
    vertices = model.get_rest_vertices(coefficients).numpy()
    bones = model.template_bone_heads + torch.tensordot(coefficients, model.bone_heads_blendshapes, 1)
    bones = bones.numpy() @ _TO_BODY_FRAME

    faces = model.faces.numpy()
    skin = np.sort(max(trimesh.graph.connected_components(trimesh.geometry.faces_to_edges(faces)), key=len))
    weights = model.dense_vertex_bone_weights.numpy() @ joint_weight_matrix(model.bone_labels)
    return Population(
        vertices=vertices[:, skin] @ _TO_BODY_FRAME,
        joints=joint_position_matrix(model.bone_labels) @ bones,
        knuckles=bones[:, [model.bone_labels.index(bone) for bone in HAND_MARKERS]],
        faces=np.searchsorted(skin, faces[np.isin(faces[:, 0], skin)]),
        weights=weights[skin],
    )


def _draw_sliders(
    count: int, random: np.random.Generator
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    # Centred above Anny's average build, which is slimmer than most adults.
    fatness = random.normal(0.6, 0.7, count)
    phenotype = {
        "gender": random.beta(0.3, 0.3, count),
        "age": random.uniform(0.7, 0.92, count),
        "muscle": random.beta(3, 3.5, count),
        "weight": 0.55 + 0.3 * fatness,
        "height": random.normal(0.39, 0.055, count),
        "proportions": random.beta(2, 2, count),
    }
    local_changes = {}
    for name, (deviation, follows_fatness) in _LOCAL_CHANGES.items():
        local_changes[name] = random.normal(follows_fatness * fatness, deviation)
        if name.startswith("l-"):
            local_changes["r-" + name.removeprefix("l-")] = local_changes[name]
    return phenotype, local_changes
