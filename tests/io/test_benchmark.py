import numpy as np
import pytest
import trimesh

from meshattn.io.benchmark import BenchmarkShape, read_benchmark, write_benchmark

MESH = trimesh.creation.icosahedron()
PLACES = np.array([0, 11, 4])


def shape(name, places=PLACES, twins=None):
    return BenchmarkShape(name, MESH.vertices, MESH.faces, places, twins)


@pytest.fixture
def folder(tmp_path):
    write_benchmark(tmp_path, [shape("cat10"), shape("cat2", twins=PLACES[::-1]), shape("dog0", PLACES[:2])])
    return tmp_path


def test_files_count_from_one_and_arrays_from_zero(folder):
    assert (folder / "corres/cat2.vts").read_text().split() == ["1", "12", "5"]
    first, second, third = read_benchmark(folder)
    assert (first.name, second.name, third.name) == ("cat2", "cat10", "dog0")
    assert (first.places.tolist(), first.twins.tolist(), second.twins) == ([0, 11, 4], [4, 11, 0], None)
    np.testing.assert_allclose(first.vertices, MESH.vertices, atol=1e-8)
    np.testing.assert_array_equal(first.faces, MESH.faces)


def test_meshes_may_lie_in_the_folder_itself(folder):
    for path in list((folder / "off").iterdir()):
        path.rename(folder / path.name)
    (folder / "off").rmdir()
    assert len(read_benchmark(folder)) == 3


def test_groups_are_names_without_their_number():
    names = ("tr_reg_080", "mesh052", "michael12")
    assert [shape(name).group for name in names] == ["tr_reg", "mesh", "michael"]


@pytest.mark.parametrize("text", ["\ufeff1\r\n12\r\n5\r\n\r\n", "   1.0e+00\n   1.2e+01\n   5.0e+00"])
def test_other_spellings(folder, text):
    (folder / "corres/cat2.vts").write_bytes(text.encode())
    assert read_benchmark(folder)[0].places.tolist() == PLACES.tolist()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("cat10.vts", "1\n12\n", "cat10.vts has 2 lines but cat2.vts has 3"),
        ("cat2.sym.vts", "1\n", "cat2.sym.vts has 1 lines"),
        ("cat2.vts", "", "cat2.vts is empty"),
        ("cat2.vts", "1\n13\n5\n", "cat2.vts, line 2: vertex 13 does not exist"),
        ("cat2.vts", "1\n-1\n5\n", "line 2: vertex -1 does not exist"),
        ("cat2.vts", "11\n4\n0\n", "line 3: .* count from 1"),
        ("cat2.vts", "1\n1.5\n5\n", "line 2: 1.5 is not a whole number"),
        ("cat2.vts", "1 12 5\n", "line 1: expected one vertex number"),
    ],
)
def test_a_bad_list_is_named(folder, name, text, message):
    (folder / "corres" / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        read_benchmark(folder)


def test_missing_parts_are_named(folder):
    (folder / "corres/dog0.vts").unlink()
    for path, message in (
        (folder, "dog0.vts is missing"),
        (folder / "corres", "no .off files"),
        (folder / "absent", "not a folder"),
    ):
        with pytest.raises(ValueError, match=message):
            read_benchmark(path)


def test_a_benchmark_is_not_overwritten(folder):
    with pytest.raises(ValueError, match="not empty"):
        write_benchmark(folder, [shape("cat2", PLACES[::-1])])
    assert read_benchmark(folder)[0].places.tolist() == PLACES.tolist()
