"""Layouts that common exporters write, and the memory that text parsers need."""

import json
import struct
import tracemalloc

import numpy as np
import pytest
import trimesh

from meshattn.io.clouds import read_cloud
from meshattn.io.landmarks import read_landmarks
from meshattn.io.meshes import read_mesh

POINTS = [[0.5, 0.25, 2.5], [1.5, 0.75, 3.5], [2.5, 1.25, 4.5]]
SQUARE = np.array([[0, 0, 1], [1, 0, 1], [0, 1, 1], [1, 1, 1]], "<f4")
PLY_VERTICES = "element vertex 4\n" + "".join(f"property float32 {axis}\n" for axis in "xyz")


def format_rows(template):
    return "".join(template.format(i=i, n=i + 1, x=x, y=y, z=z) + "\n" for i, (x, y, z) in enumerate(POINTS))


@pytest.mark.parametrize(
    ("header", "template"),
    [
        (",x,y,z", "{i},{x},{y},{z}"),
        ("\tx\ty\tz", "{i}7\t{x}\t{y}\t{z}"),
        (",0,1,2", "{i}7,{x},{y},{z}"),
        ('"","x","y","z"', '"{n}",{x},{y},{z}'),
        ('"x" "y" "z"', '"{n}" {x} {y} {z}'),
        ("Point ID,X,Y,Z", "P{n},{x},{y},{z}"),
        ("Point ID X Y Z", "{n}0 {x} {y} {z}"),
        ("time,x,y,z,Scalar field", "17,{x},{y},{z},1"),
        ("time;Z [m];Y [m];X [m]", "2024-05-01 10:00:0{i};{z};{y};{x}"),
        ("id,x_mm,y_mm,z_mm\n-,mm,mm,mm", "{n}0,{x},{y},{z}"),
        ("# t nx ny nz x y z", "9 0 0 1 {x} {y} {z}"),
        ("//X,Y,Z,Nx,Ny,Nz\n3", "{x},{y},{z},0,0,1"),
        ("stamp,normal_x,normal_y,normal_z,lidarX,lidarY,lidarZ", "9,0,0,1,{x},{y},{z}"),
        ("id,easting,northing,height", "{n}0,{x},{y},{z}"),
        ("x y z", "{x} {y} {z} 255"),
        ("", "{n} {x} {y} {z}"),
    ],
)
def test_xyz_coordinates_are_selected_by_title(tmp_path, header, template):
    (tmp_path / "a.xyz").write_text(f"{header}\n{format_rows(template)}")
    assert read_cloud(tmp_path / "a.xyz").tolist() == POINTS


@pytest.mark.parametrize(
    ("header", "cause"),
    [("a_x,a_y,a_z,b_x,b_y,b_z", "several columns"), ("id,x,y,z", "4 titles for 6 columns")],
)
def test_ambiguous_xyz_header_is_rejected(tmp_path, header, cause):
    (tmp_path / "a.xyz").write_text(f"{header}\n1,2,3,4,5,6\n")
    with pytest.raises(ValueError, match=cause):
        read_cloud(tmp_path / "a.xyz")


@pytest.mark.parametrize("title", ["Coord {}", "{} Pos (mm)", "location.{}", "scan{}", "{}_world"])
def test_landmark_coordinates_take_precedence_over_row_numbers(tmp_path, title):
    titles = ["Index", "Name", *map(title.format, "XYZ")]
    (tmp_path / "a.csv").write_text(",".join(titles) + "\n1,Sellion,0.5,0.25,2.5\n")
    (tmp_path / "a.json").write_text(json.dumps([dict(zip(titles, [1, "Sellion", *POINTS[0]], strict=True))]))
    for name in ("a.csv", "a.json"):
        assert read_landmarks(tmp_path / name)["Sellion"].tolist() == POINTS[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Index,Name,R,A,S\n5,Sellion,0.5,0.25,2.5\n"),
        ("a.csv", 'Index,Name,Position\n5,Sellion,"0.5, 0.25, 2.5"\n'),
        ("a.csv", "Index,Name\n1,Sellion\n2,Crotch\n3,Nuchale\n"),
        ("a.json", '[{"index": 5, "name": "Sellion", "point": [0.5, 0.25, 2.5]}]'),
    ],
)
def test_row_numbers_are_never_read_as_vertex_indices(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="may hold row numbers"):
        read_landmarks(tmp_path / name)


def test_text_ply_rows_may_span_lines(tmp_path):
    colors = "".join(f"property uchar {name}\n" for name in ("red", "green", "blue"))
    header = f"ply\nformat ascii 1.0\n{PLY_VERTICES}{colors}element face 1\n"
    rows = "".join(f"{x} {y} {z} \n200 100 50 \n" for x, y, z in SQUARE)
    text = f"{header}property list uchar int vertex_indices\nend_header\n{rows}3 0 1\n2\n"
    (tmp_path / "a.ply").write_text(text)
    vertices, faces = read_mesh(tmp_path / "a.ply")
    assert vertices.tolist() == SQUARE.tolist() and faces.tolist() == [[0, 1, 2]]
    (tmp_path / "a.ply").write_text(text.replace("200 100 50", "200 100", 1))
    with pytest.raises(ValueError, match="vertex row 1 has fewer numbers"):
        read_mesh(tmp_path / "a.ply")


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_triangle_strips_alternate_winding_and_restart(tmp_path, encoding):
    strips = np.array([10, 0, 1, 2, 3, 3, -1, 3, 2, 0, -1], "<i4")
    header = f"ply\nformat {encoding} 1.0\n{PLY_VERTICES}element tristrips 1\n"
    header += "property list int int vertex_indices\nend_header\n"
    text = "\n".join(" ".join(map(str, row)) for row in (*SQUARE, strips)).encode()
    body = text if encoding == "ascii" else SQUARE.tobytes() + strips.tobytes()
    (tmp_path / "a.ply").write_bytes(header.encode() + body)
    assert read_mesh(tmp_path / "a.ply")[1].tolist() == [[0, 1, 2], [2, 1, 3], [3, 2, 0]]


@pytest.mark.parametrize(
    ("header", "padding"),
    [
        ("VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 4\nPOINTS 4", 0),
        ("COLUMNS x y z\nPOINTS 4", 0),
        (
            "FIELDS x y z _ a _ _\nSIZE 4 4 4 1 1 1 1\nTYPE F F F U U U U\nCOUNT 1 1 1 4 1 0 2\n"
            "WIDTH 2\nHEIGHT 2",
            7,
        ),
    ],
)
def test_pcd_header_variants(tmp_path, header, padding):
    body = b"".join(row.tobytes() + bytes(padding) for row in SQUARE)
    (tmp_path / "a.pcd").write_bytes(f"{header}\nDATA binary\n".encode() + body)
    assert read_cloud(tmp_path / "a.pcd").tolist() == SQUARE.tolist()


def write_glb(path, arrays, nodes, attributes=None, mesh=None, primitive=None, **description):
    """Accessor 0 holds the indices, and `arrays` follow, starting with the positions."""
    buffer, views, accessors = b"", [], []
    for values in (np.array([[0], [1], [2], [2], [1], [3]], "u4"), *arrays):
        component_type = {"B": 5121, "h": 5122, "H": 5123, "I": 5125, "f": 5126}[values.dtype.char]
        kind = {1: "SCALAR", 3: "VEC3", 4: "VEC4", 16: "MAT4"}[values.shape[1]]
        accessor = {"bufferView": len(views), "componentType": component_type, "type": kind}
        accessors.append(accessor | {"count": len(values), "normalized": values.itemsize == 2})
        views.append({"buffer": 0, "byteOffset": len(buffer), "byteLength": values.nbytes})
        buffer += values.tobytes()
    primitive = {"attributes": {"POSITION": 1, **(attributes or {})}, "indices": 0, **(primitive or {})}
    description |= {"asset": {"version": "2.0"}, "scenes": [{"nodes": [0]}], "nodes": nodes}
    description |= {"accessors": accessors, "bufferViews": views, "buffers": [{"byteLength": len(buffer)}]}
    text = json.dumps(description | {"meshes": [{"primitives": [primitive], **(mesh or {})}]}).encode()
    header = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + len(buffer), len(text), b"JSON")
    path.write_bytes(header + text + struct.pack("<I4s", len(buffer), b"BIN") + buffer)
    return path


@pytest.mark.parametrize(("dtype", "scale"), [("i2", -32767), ("u2", 65535)])
def test_glb_normalized_positions_are_dequantized(tmp_path, dtype, scale):
    path = write_glb(tmp_path / "a.glb", [(SQUARE * scale).astype(dtype)], [{"mesh": 0, "scale": [2, 2, 2]}])
    np.testing.assert_allclose(read_mesh(path)[0], 2 * np.sign(scale) * SQUARE)


def test_glb_skin_applies_joint_poses_and_ignores_mesh_node_transform(tmp_path):
    nodes = [
        {"children": [1, 2], "scale": [0.01] * 3},
        {"mesh": 0, "skin": 0, "translation": [7, 7, 7]},
        {"children": [3]},
        {"translation": [0, 0, 300], "rotation": [0, 0, 0.5**0.5, 0.5**0.5]},
    ]
    joints, weights = np.tile(np.uint8([0, 1, 0, 0]), (4, 1)), np.tile(np.float32([0.75, 0.25, 0, 0]), (4, 1))
    inverse_binds = np.tile(np.diag(np.float32([100, 100, 100, 1])).ravel(), (2, 1))
    arrays, skins = [SQUARE, joints, weights, inverse_binds], [{"joints": [2, 3], "inverseBindMatrices": 4}]
    path = write_glb(tmp_path / "a.glb", arrays, nodes, {"JOINTS_0": 2, "WEIGHTS_0": 3}, skins=skins)
    posed = SQUARE[:, [1, 0, 2]] * [-1, 1, 1] + [0, 0, 3]
    np.testing.assert_allclose(read_mesh(path)[0], 0.75 * SQUARE + 0.25 * posed, atol=1e-6)


def test_glb_default_morph_weights_are_applied(tmp_path):
    options = {"mesh": {"weights": [0.5]}, "primitive": {"targets": [{"POSITION": 2}]}}
    path = write_glb(tmp_path / "a.glb", [SQUARE, 4 * SQUARE], [{"mesh": 0}], **options)
    np.testing.assert_allclose(read_mesh(path)[0], 3 * SQUARE)


def test_glb_unsupported_features_are_named(tmp_path):
    node = {"mesh": 0, "extensions": {"EXT_mesh_gpu_instancing": {}}}
    with pytest.raises(ValueError, match="EXT_mesh_gpu_instancing"):
        read_mesh(write_glb(tmp_path / "a.glb", [SQUARE], [node]))
    with pytest.raises(ValueError, match="TRIANGLE_FAN"):
        read_mesh(write_glb(tmp_path / "a.glb", [SQUARE], [{"mesh": 0}], primitive={"mode": 6}))


@pytest.mark.parametrize("suffix", ["obj", "off", "ply", "stl", "xyz", "pcd"])
def test_text_parser_peak_memory_is_under_four_times_file_size(tmp_path, suffix):
    mesh, path = trimesh.creation.icosphere(5), tmp_path / f"a.{suffix}"
    if suffix in ("xyz", "pcd"):
        header = f"FIELDS x y z\nPOINTS {3 * len(mesh.faces)}\nDATA ascii" if suffix == "pcd" else ""
        np.savetxt(path, mesh.triangles.reshape(-1, 3), "%.6f", header=header, comments="")
    else:
        options = {"ply": {"encoding": "ascii"}, "stl": {"file_type": "stl_ascii"}}
        mesh.export(path, **options.get(suffix, {}))
    expected = mesh.triangles.reshape(-1, 3) if suffix in ("xyz", "pcd", "stl") else mesh.vertices
    np.testing.assert_allclose(read_cloud(path), expected, atol=1e-6)  # also imports the parser
    tracemalloc.start()
    try:
        read_cloud(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * path.stat().st_size


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xyz", "id;x;y;z\n1;0,5;0,25;2,500\n"),
        ("a.xyz", "id,x,y,z\n1,0.5,0.25,2.5\nTotal,0.5,0.25,2.5\n"),
        ("a.pcd", "FIELDS x y z\rPOINTS 1\rDATA ascii\r0.5 0.25 2.5\r"),
    ],
)
def test_decimal_commas_summary_rows_and_cr_line_ends(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_cloud(tmp_path / name).tolist() == POINTS[:1]


@pytest.mark.parametrize("text", ["id,x,y\n1,0.5,0.25\n", "id,x,y,z\n1,0.5,0.25,\n"])
def test_index_column_never_substitutes_for_missing_axis(tmp_path, text):
    (tmp_path / "a.xyz").write_text(text)
    with pytest.raises(ValueError, match="the header 'id,x,y"):
        read_cloud(tmp_path / "a.xyz")


def test_text_ply_polygons_are_triangulated_in_trimesh_order(tmp_path):
    header = f"ply\nformat ascii 1.0\n{PLY_VERTICES}element face 3\nproperty list uchar int vertex_indices\n"
    rows = "".join(f"{x} {y} {z}\n" for x, y, z in SQUARE)
    (tmp_path / "a.ply").write_text(f"{header}end_header\n{rows}4 0 1 3 2\n3 0 1 2\n4 2 3 1 0\n")
    expected = trimesh.load_mesh(tmp_path / "a.ply", process=False).faces
    np.testing.assert_array_equal(read_mesh(tmp_path / "a.ply")[1], expected)
