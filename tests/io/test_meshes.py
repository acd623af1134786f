import codecs

import numpy as np
import pytest
import trimesh

from meshattn.geometry.triangles import area_vectors
from meshattn.io.clouds import read_cloud
from meshattn.io.meshes import read_mesh
from tests.geometry.meshes import blob
from tests.io.samples import MESH_KINDS, binary_ply, exported

# A unit square and a triangle, with the first, one middle and the last vertex unused.
POINTS = np.array([[9, 9, 9], [0, 0, 0], [1, 0, 0], [8, 8, 8], [1, 1, 0], [0, 1, 0], [2, 0, 0], [7, 7, 7]])
ROWS = "".join(f"{x} {y} {z}\n" for x, y, z in POINTS)
V = [f"v {row}\n" for row in ROWS.splitlines()]
PLY = (
    "ply\ncomment by Zoë\nformat ascii 1.0\nelement vertex 8\nproperty float x\nproperty float y\n"
    "property float z\nelement face 2\nproperty list uchar int vertex_indices\nend_header\n"
)
TEXTS = {
    "plain.obj": "".join(V) + "f 2 3 5 6\nf 3 7 5",
    "textured.OBJ": "# from C:\\scans\\\n"
    + "".join(V)
    + "vt 0 0\nvt 1 1\nvn 0 0 1\ng Zoë\nusemtl a\nf 2/1/1 3/1/1 \\\n5/1/1 6/1/1\n"
    + "o b\nusemtl b\n  f\t3/2 7/2 5/2 # last\n",
    "relative.obj": "".join(V[:6]) + "f -5//1 -4//1 -2//1 -1//1\n" + V[6] + "f -5 -1 -3\n" + V[7],
    "plain.off": "OFF\n8 2 0\n" + ROWS + "4 1 2 4 5\n3 2 6 4\n",
    "coloured.Off": "# Zoë\nCOFF 8 2 0\n\n"
    + ROWS.replace("\n", " 1 1 1 1\n")
    + "4 1 2 4 5 .5 0 0\n3 2 6 4\n",
    "mixed.PLY": PLY + ROWS + "\n4 1 2 4 5\n3 2 6 4\n\n",
}
ENCODINGS = {
    "utf-8": str.encode,
    "windows": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "latin-1": lambda text: text.encode("latin-1"),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", TEXTS)
def test_text_files_keep_their_vertices(tmp_path, name, encoding):
    path = tmp_path / name
    path.write_bytes(ENCODINGS[encoding](TEXTS[name]))
    vertices, faces = read_mesh(path)
    assert (vertices.dtype, faces.dtype) == (np.float64, np.int64)
    np.testing.assert_array_equal(vertices, POINTS)
    np.testing.assert_array_equal(read_cloud(path), POINTS)
    assert sorted(np.sort(faces).tolist()) == [[1, 2, 4], [1, 4, 5], [2, 4, 6]]
    np.testing.assert_array_equal(area_vectors(vertices, faces), [[0, 0, 0.5]] * 3)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_every_format_is_read(tmp_path, kind):
    path = tmp_path / f"scan.{kind.upper()}"
    path.write_bytes(exported(kind))
    vertices, faces = read_mesh(str(path))
    true_vertices, true_faces = blob(1)
    np.testing.assert_allclose(vertices[faces], true_vertices[true_faces], atol=1e-6)
    np.testing.assert_array_equal(
        faces.ravel(), np.arange(faces.size) if "stl" in kind else true_faces.ravel()
    )


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("polygons", "triangles"),
    [
        ([[2, 6, 4], [1, 2, 4, 5]], [[1, 2, 4], [1, 4, 5], [2, 4, 6]]),
        ([[1, 2, 4, 5], [2, 6, 4]], [[1, 2, 4], [1, 4, 5], [2, 4, 6]]),
        ([[1, 2, 4, 5]], [[1, 2, 4], [1, 4, 5]]),
        ([[1, 2, 6, 4, 5]], [[1, 2, 6], [1, 4, 5], [1, 4, 6]]),
    ],
)
def test_binary_polygons(tmp_path, polygons, triangles, order):
    (tmp_path / "a.ply").write_bytes(binary_ply(POINTS, polygons, order) + b"\n")
    vertices, faces = read_mesh(tmp_path / "a.ply")
    np.testing.assert_array_equal(vertices, POINTS)
    assert sorted(np.sort(faces).tolist()) == triangles
    assert (area_vectors(vertices, faces)[:, 2] >= 0).all()


def test_an_archive_with_other_names_and_quads(tmp_path):
    np.savez(tmp_path / "a.npz", V=POINTS, F=[[1, 2, 4, 5]])
    assert read_mesh(tmp_path / "a.npz")[1].tolist() == [[1, 2, 4], [1, 4, 5]]
    np.savez(tmp_path / "a.npz", V=POINTS)
    with pytest.raises(ValueError, match=r"a\.npz.*needs an array named faces"):
        read_mesh(tmp_path / "a.npz")


def test_parts_of_a_scene_are_put_in_place(tmp_path):
    vertices, faces = blob(1)
    scene = trimesh.Scene()
    for shift in (0, 5):
        move = trimesh.transformations.translation_matrix([shift, 0, 0])
        scene.add_geometry(trimesh.Trimesh(vertices, faces, process=False), transform=move)
    scene.export(tmp_path / "two.glb")
    points, triangles = read_mesh(tmp_path / "two.glb")
    np.testing.assert_allclose(
        np.sort(points[:, 0]), np.sort(np.r_[vertices[:, 0], vertices[:, 0] + 5]), atol=1e-6
    )
    assert len(np.unique(triangles)) == len(points)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.9])
@pytest.mark.parametrize("kind", [kind for kind in MESH_KINDS if kind != "obj"])
def test_a_file_cut_short_is_refused(tmp_path, kind, share):
    content = exported(kind)
    path = tmp_path / f"scan.{kind}"
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match=f"scan.{kind} is damaged, cut short"):
        read_mesh(path)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.ply", "", "is empty"),
        ("a.fbx", "x", "must end with .ply"),
        ("a.obj", "".join(V), "no faces, only 8 points"),
        ("a.off", "OFF\n8 0 0\n" + ROWS, "no faces, only 8 points"),
        ("a.ply", PLY.replace("face 2", "face 0") + ROWS, "no faces, only 8 points"),
        ("a.obj", "".join(V) + "f 1 2 9", "uses vertex 8"),
        ("a.obj", "".join(V) + "f 0 1 2", "uses vertex -1"),
        ("a.obj", "".join(V) + "f 1 2 3\nf 1 2", "face 2 has only 2 corners"),
        ("a.obj", "v 0,5 1,5 2,5\n", "0,5"),
        ("a.off", "OFF\n8 1 0\n" + ROWS + "3 0 1 8", "uses vertex 8"),
        ("a.off", "OFF\n8 1 0\n" + ROWS + "4 0 1 2", "3 of its 4 corners"),
        ("a.ply", PLY + ROWS + "3 0 1 2\n3 0 1 99", "uses vertex 99"),
        ("a.ply", PLY + ROWS + "3 0 1 2\n4 0 1 2", "face row 2 of 2, after 4 of 5 numbers"),
    ],
)
def test_errors_name_the_file_and_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read_mesh(tmp_path / name)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.ply"):
        read_mesh(tmp_path / "absent.ply")


@pytest.mark.parametrize(
    ("name", "vertex_count", "face_count"),
    [
        ("assimp/3DSMaxExport.STL", 6000, 2000),
        ("assimp/cube_binary_header_with_RN_newline.ply", 8, 12),
        ("assimp/cube_usemtl.obj", 8, 12),
        ("assimp/testmixed.obj", 8, 12),
        ("assimp/triangle_with_two_solids.stl", 6, 2),
        ("trimesh/comments.off", 8, 12),
        ("trimesh/whitespace.off", 8, 12),
        ("trimesh/fuze.ply", 502, 1000),
        ("trimesh/suzanne.ply", 1966, 968),
    ],
)
def test_files_from_other_tools(shared_data, name, vertex_count, face_count):
    vertices, faces = read_mesh(shared_data / "formats" / name)
    assert (len(vertices), len(faces)) == (vertex_count, face_count)
