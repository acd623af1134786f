"""A made-up body that differs from the open one as SMPL does, and files laid out like SMPL's releases."""

import pickle
import struct

import numpy as np
import roma
import torch
from scipy import sparse
from scipy.spatial import KDTree
from smplx import SMPL
from smplx.utils import Struct

from meshattn.body import JOINT_NAMES, PARENTS
from meshattn.geometry.triangles import closest_on_faces, undirected_edges

ORIGIN_TO_PELVIS = np.array([0, -0.23, 0.03])
# For the left side and the middle: rotation vectors of the rest pose, and metres that joints are moved.
REST_POSE = {
    "hip": (0, 0.1, 0.07),
    "ankle": (0.08, 0, 0),
    "shoulder": (0.1, 0.1, -0.15),
    "elbow": (0, -0.2, 0.1),
    "head": (0.1, 0, 0),
}
JOINT_SHIFTS = {
    "pelvis": (0, 0.07, 0),
    "hip": (-0.045, -0.02, 0),
    "spine1": (0, 0.05, -0.01),
    "spine2": (0, 0.04, 0),
    "knee": (0, -0.015, 0),
    "collar": (0.04, -0.02, -0.02),
    "shoulder": (-0.01, 0.015, 0),
    "head": (0, -0.02, 0.02),
}


def both_sides(table, reflection):
    rows = np.array([table.get(name.split("_")[-1], (0, 0, 0)) for name in JOINT_NAMES], dtype=float)
    rows[[name.startswith("right") for name in JOINT_NAMES]] *= reflection
    return rows


def closest_points(points, vertices, faces):
    nearby = KDTree(vertices[faces].mean(1)).query(points, 10)[1]
    return closest_on_faces(points, vertices, faces[nearby])


def remeshed(body, random):
    """The open body's skin under other triangles: a coarse level, subdivided, projected back and shuffled."""
    template, level = body.template.double().numpy(), body.hierarchy.levels[1]
    coarse, faces = template[level.vertex_ids], level.faces.numpy()
    edges, edge_ids, _ = undirected_edges(faces)
    (a, b, c), (ab, bc, ca) = faces.T, len(coarse) + edge_ids.reshape(-1, 3).T
    faces = np.concatenate([np.c_[a, ab, ca], np.c_[b, bc, ab], np.c_[c, ca, bc], np.c_[ab, bc, ca]])
    order = random.permutation(len(coarse) + len(edges))
    points = np.concatenate([coarse, coarse[edges].mean(1)])[order]
    corners, weights = closest_points(points, template, body.faces.numpy())

    def carry(values):
        return np.einsum("nk,nk...->n...", weights, values.double().numpy()[corners])

    return np.argsort(order)[faces], carry


def regressor_for(joints, vertices):
    """Sparse affine weights that put each joint exactly in place."""
    regressor = np.zeros((len(joints), len(vertices)))
    for row, joint, near in zip(regressor, joints, KDTree(vertices).query(joints, 150)[1], strict=True):
        row[near] = np.linalg.pinv(np.c_[vertices[near], np.ones(len(near))].T) @ np.r_[joint, 1]
    return regressor


def ripples(random, points, count):
    """(V, 3, count) smooth fields of unit height, with wavelengths near a metre."""
    phases = points @ random.normal(0, 4, (3, 3 * count)) + random.uniform(0, 7, 3 * count)
    return np.sin(phases).reshape(-1, 3, count)


def made_up_smpl(body, seed=0, mean_shape=(1, -1, 0.5)):
    """Another mesh, mean shape, shape space, rest pose, origin, joints and skinning, and pose correctives."""
    random = np.random.default_rng(seed)
    faces, carry = remeshed(body, random)
    rotations = roma.rotvec_to_rotmat(torch.tensor(both_sides(REST_POSE, [1, -1, -1])).float())
    betas = torch.zeros(11, body.shape_count)
    betas[:, : len(mean_shape)] = torch.tensor(mean_shape)
    betas[1:, :10] += torch.tensor(np.linalg.qr(random.normal(size=(10, 10)))[0])
    vertices, joints = body(rotations, betas)
    shapes = carry(vertices.permute(1, 2, 0))
    template = shapes[..., 0] + 0.004 * ripples(random, shapes[..., 0], 1)[..., 0]
    regressor = regressor_for(joints[0].numpy() + both_sides(JOINT_SHIFTS, [-1, 1, 1]), template)
    weights = carry(body.skinning_weights).clip(0) ** 1.5
    weights /= weights.sum(1, keepdims=True)
    near_joint = 4 * weights[:, 1:] * (1 - weights[:, 1:])
    return {
        "v_template": template - regressor[0] @ template + ORIGIN_TO_PELVIS,
        "shapedirs": shapes[..., 1:] - shapes[..., :1] + 0.001 * ripples(random, template, 10),
        "posedirs": 0.003 * near_joint.repeat(9, 1)[:, None] * ripples(random, template, 207),
        "weights": weights,
        "J_regressor": regressor,
        "kintree_table": np.array([PARENTS, range(24)]).astype(np.uint32),
        "f": faces.astype(np.uint32),
    }


def smplx_body(arrays, poses, betas, translation):
    model = SMPL("", data_struct=Struct(**arrays), num_betas=len(betas))
    with torch.no_grad():
        output = model(betas.expand(len(poses), -1), poses[:, 1:].flatten(1), poses[:, 0], translation)
    return output.vertices, output.joints[:, :24]


class Ch:
    """Pickles as a chumpy array does."""

    def __init__(self, x):
        self.__dict__ = {"x": x, "_dirty_vars": {"x"}, "_itr": None, "_depends_on_deps": {}}


class Python2Pickler(pickle._Pickler):
    """Writes byte strings and the module names of 2015."""

    def save(self, value, save_persistent_id=True):
        if isinstance(value, (str, bytes)):
            data = value.encode() if isinstance(value, str) else value
            self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)
        elif callable(value):
            module = "chumpy.ch" if value is Ch else value.__module__
            for new, old in (("._", "."), ("builtins", "__builtin__"), ("copyreg", "copy_reg")):
                module = module.replace(new, old)
            self.write(pickle.GLOBAL + f"{module}\n{value.__name__}\n".encode())
        else:
            super().save(value)


def write_release(path, arrays, protocol=2):
    contents = arrays | {
        "shapedirs": Ch(np.asfortranarray(arrays["shapedirs"])),
        "J_regressor": sparse.csc_matrix(arrays["J_regressor"]),
        "bs_style": "lbs",
        "pose_training_info": {"weight": np.float64(1)},
    }
    with path.open("wb") as file:
        Python2Pickler(file, protocol).dump(contents)
    return path
