"""One small mesh in every format."""

import gzip
import io
import struct

import numpy as np
import pypcd4
import trimesh

from tests.geometry.meshes import blob

MESH_KINDS = ["ply", "ascii.ply", "ply.gz", "obj", "off", "stl", "ascii.stl", "glb", "npz"]
PCD_KINDS = ["ascii.pcd", "binary.pcd", "binary_compressed.pcd"]
CLOUD_KINDS = [*(kind for kind in MESH_KINDS if "stl" not in kind), *PCD_KINDS, "xyz", "pts", "npy"]


def written(write, *arguments, **keywords):
    file = io.BytesIO()
    write(file, *arguments, **keywords)
    return file.getvalue()


def exported(kind, with_faces=True):
    vertices, faces = blob(1)
    if kind == "ply.gz":
        return gzip.compress(exported("ply", with_faces), mtime=0)
    if kind == "npz":
        arrays = {"vertices": vertices, "faces": faces} if with_faces else {"arr_0": vertices}
        return written(np.savez_compressed, **arrays)
    if kind == "npy":
        return written(np.save, vertices)
    if kind in PCD_KINDS:
        return written(pypcd4.PointCloud.from_xyz_points(vertices).save, pypcd4.Encoding(kind[:-4]))
    if kind in ("xyz", "pts") or (kind == "off" and not with_faces):
        header = {"xyz": "x y z", "pts": f"{len(vertices)}", "off": f"OFF\n{len(vertices)} 0 0"}[kind]
        return written(np.savetxt, vertices, "%.7f", header=header, comments="")
    shape = trimesh.Trimesh(vertices, faces, process=False) if with_faces else trimesh.PointCloud(vertices)
    if kind == "ascii.ply":
        return shape.export(file_type="ply", encoding="ascii")
    content = shape.export(file_type="stl_ascii" if kind == "ascii.stl" else kind)
    return content.encode() if isinstance(content, str) else content


def binary_ply(points, polygons, order="<"):
    """With values before and after each face's corners, and with edges."""
    header = (
        f"ply\nformat binary_{'big' if order == '>' else 'little'}_endian 1.0\nelement vertex {len(points)}\n"
        f"property double x\nproperty double y\nproperty double z\nelement face {len(polygons)}\n"
        "property uchar flags\nproperty list uint8 int32 vertex_indices\nproperty list uchar float texcoord\n"
        "element edge 1\nproperty int vertex1\nproperty int vertex2\nend_header\n"
    )
    rows = [
        struct.pack(f"{order}BB{size}iB{2 * size}f", 7, size, *polygon, 2 * size, *[0.5] * 2 * size)
        for polygon, size in zip(polygons, map(len, polygons), strict=True)
    ]
    edge = struct.pack(f"{order}ii", 0, 1)
    return b"".join([header.encode(), np.asarray(points, f"{order}f8").tobytes(), *rows, edge])
