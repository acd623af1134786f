"""Writes the open body's file. Needs the `bake` extra."""

from pathlib import Path

import numpy as np
import typer

from meshattn.body.model import OPEN_BODY
from meshattn.body.skeleton import JOINT_MIRROR, JOINT_NAMES, PARENTS
from meshattn.geometry.hierarchy import MeshHierarchy
from tools.bake_body.fit import joint_regressor, shape_space, sparse_weights
from tools.bake_body.population import Population, draw_population
from tools.bake_body.remesh import REFLECT, SymmetricMesh, remesh
from tools.bake_body.surface import cover_toes, fill_cavities, subdivide
from tools.bake_body.t_pose import to_t_pose

_VERTEX_COUNT = 6890
_SHAPE_COUNT = 20
_POPULATION_SIZE = 1000
_JOINT_SWAP = np.eye(len(JOINT_NAMES))[list(JOINT_MIRROR)]
# Edge length relative to the rest of the body, where even spacing would lose fingers and face.
_SPACING = {"hand": 0.52, "wrist": 0.7, "head": 0.8}
# Hollows of the head too narrow for a ball of this radius are closed.
_PROBE_RADIUS = 0.013


def even_mesh(population: Population) -> SymmetricMesh:
    """The new mesh, with a sampler that reads Anny's own vertices."""
    mean = population.vertices.mean(0)
    parts = [name.rpartition("_")[2] for name in JOINT_NAMES]
    radii = _PROBE_RADIUS * population.weights[:, JOINT_NAMES.index("head")]
    (toes,) = np.nonzero(population.weights[:, JOINT_NAMES.index("left_foot")] > 0.3)
    subdivision, children = subdivide(population.faces)
    smooth = (
        subdivision @ fill_cavities(mean, population.faces, radii) @ cover_toes(mean, population.faces, toes)
    )
    left_faces = children[mean[population.faces, 0].mean(1) > 0].reshape(-1, 3)
    spacing = smooth @ population.weights @ [_SPACING.get(part, 1) for part in parts]
    mesh = remesh(smooth @ mean, left_faces, spacing, _VERTEX_COUNT)
    return mesh._replace(sampler=mesh.sampler @ smooth)


def bake(population: Population, mesh: SymmetricMesh, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Every array of the body's file."""
    weights = sparse_weights(mesh.transfer(population.weights, _JOINT_SWAP), mesh.faces)
    a_posed = np.stack([mesh.transfer(vertices, np.diag(REFLECT)) for vertices in population.vertices])
    joints = (population.joints + population.joints[:, JOINT_MIRROR] * REFLECT) / 2
    shapes, joints = to_t_pose(a_posed, joints, population.knuckles, weights)
    template, directions, betas = shape_space(shapes, _SHAPE_COUNT)
    modelled = template + np.tensordot(betas, directions, (1, 2))
    print(f"{_SHAPE_COUNT} components leave {1000 * np.linalg.norm(modelled - shapes, axis=2).mean():.2f} mm")
    floats = {
        "v_template": template,
        "shapedirs": directions,
        "weights": weights,
        "J_regressor": joint_regressor(modelled, joints, weights, mesh.mirror, random),
    }
    return {
        **{key: array.astype(np.float32) for key, array in floats.items()},
        "kintree_table": np.array([PARENTS, range(len(PARENTS))]),
        "f": mesh.faces,
        "mirror": mesh.mirror,
        **MeshHierarchy.build(template.astype(np.float32), mesh.faces).to_arrays(),
    }


def main(out: Path = OPEN_BODY, seed: int = 0) -> None:
    """Bake the open body. Trained weights are tied to the mesh they were trained on."""
    random = np.random.default_rng(seed)
    population = draw_population(_POPULATION_SIZE, random)
    arrays = bake(population, even_mesh(population), random)
    np.savez_compressed(out, allow_pickle=False, **arrays)


if __name__ == "__main__":
    typer.run(main)
