import re

import numpy as np
import pytest

from meshattn.io.clouds import read_cloud
from tests.geometry.meshes import blob
from tests.io.samples import CLOUD_KINDS, MESH_KINDS, exported

PCD = "# Zoë\nFIELDS i x y z\nSIZE 4 4 4 4\nTYPE F F F F\nWIDTH 1\nHEIGHT 2\nPOINTS 2\nDATA ascii\n"


@pytest.mark.parametrize("kind", CLOUD_KINDS)
def test_every_format_keeps_its_points(tmp_path, kind):
    path = tmp_path / f"0.{kind.upper()}"
    path.write_bytes(exported(kind, with_faces=False))
    np.testing.assert_allclose(read_cloud(path), blob(1)[0], atol=1e-6)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_a_mesh_gives_its_vertices(tmp_path, kind):
    (tmp_path / f"0.{kind}").write_bytes(exported(kind))
    vertices, faces = blob(1)
    expected = vertices[faces.ravel()] if "stl" in kind else vertices
    np.testing.assert_allclose(read_cloud(tmp_path / f"0.{kind}"), expected, atol=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("0.pcd", PCD + "9  1 2 3.5 \n9\t4 5 6\n\n"),
        ("0.pts", "1\n1 2 3.5\n1\n4 5 6\n"),
        ("0.xyz", "Zoë, 2 May\nz (m);y (m);x (m)\n3.5;2;1\n6;5;4\n"),
    ],
)
def test_text_as_windows_saves_it(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert read_cloud(tmp_path / name).tolist() == [[1, 2, 3.5], [4, 5, 6]]


@pytest.mark.parametrize("share", [0.02, 0.3, 0.9])
@pytest.mark.parametrize("kind", [kind for kind in CLOUD_KINDS if kind not in ("obj", "xyz")])
def test_a_file_cut_short_is_refused(tmp_path, kind, share):
    content = exported(kind, with_faces=False)
    (tmp_path / f"0.{kind}").write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match=f"0.{kind} cannot be read"):
        read_cloud(tmp_path / f"0.{kind}")


@pytest.mark.parametrize("kind", CLOUD_KINDS)
def test_an_empty_file_or_one_of_another_kind_is_refused_in_one_line(tmp_path, kind):
    path = tmp_path / f"0.{kind}"
    others = [
        exported(other) for other in ("ascii.ply", "glb", "npy", "ascii.pcd") if other[-3:] != kind[-3:]
    ]
    for content in [b"", b"<html>\n<p>Not found</p>\n</html>\n", *others]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"0\.{kind} (is empty|cannot be read.*: .+)\Z"):
            read_cloud(path)


@pytest.mark.parametrize("row", ["1 2 3x", "n/a 2 3", "1 2"])
def test_a_damaged_first_row_is_not_taken_for_a_title(tmp_path, row):
    (tmp_path / "0.xyz").write_text(f"{row}\n4 5 6\n")
    with pytest.raises(ValueError, match=f"the row '{row}'"):
        read_cloud(tmp_path / "0.xyz")


def test_files_from_other_tools_keep_their_count_and_order(shared_data):
    paths = [path for path in (shared_data / "formats").glob("*/*") if path.stem != "LICENSE"]
    assert paths
    for path in paths:
        points, (count, rows) = read_cloud(path), declared(path)
        assert len(points) == count, path
        if rows is not None:
            np.testing.assert_allclose(points, rows, rtol=1e-6, err_msg=path.name)


def declared(path):
    """The count that the file gives, and its points unless they are compressed."""
    content, suffix = path.read_bytes(), path.suffix.lower()
    if suffix == ".stl" and b"endsolid" not in content:
        rows = np.frombuffer(content, "3<f4, (3,3)<f4, <u2", offset=84)["f1"].reshape(-1, 3)
        return len(rows), rows
    patterns = {
        ".ply": rb"(?s)element vertex (\d+).*?end_header *\r?\n",
        ".pcd": rb"POINTS (\d+)\s+DATA \w+\r?\n",
        ".off": rb"(?m)^\s*(?:OFF)?\s*(\d+)\s+\d+\s+\d+.*",
    }
    header = re.search(patterns[suffix], content) if suffix in patterns else None
    count, body = (int(header[1]), content[header.end() :]) if header else (None, content)
    if b"DATA binary_compressed" in content:
        return count, None
    if re.search(rb"(format|DATA) binary", content):
        first = np.frombuffer(body, ">f4" if b"big_endian" in content else "<f4", 3)
        assert read_cloud(path)[0].tolist() == first.tolist(), path
        return count, None
    keyword = {".obj": rb"v\s", ".stl": rb"vertex\s"}.get(suffix, rb"")
    rows = re.findall(rb"(?m)^\s*" + keyword + rb"[ \t]*([-+.\d]\S*)[ \t]+(\S+)[ \t]+([^\s#]+)", body)[:count]
    return count or len(rows), np.array(rows).astype(float)
