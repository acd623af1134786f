"""Headers that claim too much, and files that would run code."""

import gzip
import json
import pickle
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

from meshattn.io import limits
from meshattn.io.amass import read_amass
from meshattn.io.clouds import read_cloud
from meshattn.io.depth import read_depth
from meshattn.io.inert_pickle import read_pickled_arrays
from meshattn.io.landmarks import read_landmarks
from meshattn.io.meshes import read_mesh
from meshattn.io.smpl import read_smpl
from tests.io.samples import written

TOO_MANY = limits.POINTS + 1


def ply(count, form="binary_little_endian", extra=""):
    fields = "".join(f"property float {axis}\n" for axis in "xyz")
    return f"ply\nformat {form} 1.0\nelement vertex {count}\n{fields}{extra}end_header\n".encode()


def pcd(count, values=1, data="binary_compressed", unpacked=2**32 - 1):
    header = f"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 {values}\nWIDTH {count}\nPOINTS {count}\n"
    return f"{header}DATA {data}\n".encode() + struct.pack("<III", 4, unpacked, 0)


def npy(*shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return written(np.lib.format.write_array_header_1_0, header)


def npz(**members):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(f"{name}.npy", content)

    return written(write)


def png(side):
    content = written(Image.new("I;16", (1, 1)).save, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def tiff(side):
    content = written(Image.new("I;16", (77, 77)).save, "TIFF")
    return content.replace(struct.pack("<I", 77), struct.pack("<I", side), 2)


def glb(count, copies=1, spare=1, **more):
    accessor = {"componentType": 5126, "type": "VEC3"}
    description = {
        "accessors": [accessor | {"count": count, "bufferView": 0}, accessor | {"count": spare}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
        "nodes": [{"mesh": 0}] * copies,
    }
    text = json.dumps(description | more).encode()
    return struct.pack("<4sIII4s", b"glTF", 2, 20 + len(text), len(text), b"JSON") + text


CLAIMS = {
    "binary.ply": (read_mesh, ply(TOO_MANY), "too large.*50,000,001 vertices"),
    "ascii.ply": (read_mesh, ply(TOO_MANY, "ascii"), "too large"),
    "faces.ply": (read_mesh, ply(0, extra=f"element face {limits.FACES + 1}\n"), "too large.* faces"),
    "short.ply": (read_mesh, ply(limits.POINTS), "ends before"),
    "a.ply.gz": (read_mesh, gzip.compress(ply(TOO_MANY)), "too large"),
    "endless.ply.gz": (read_mesh, gzip.compress(ply(3)) + gzip.compress(bytes(2**20)) * 40, "expands to"),
    "a.off": (read_mesh, f"OFF\n{TOO_MANY} 1 0\n".encode(), "too large"),
    "a.stl": (read_mesh, bytes(80) + b"\xff" * 54, "do not fit 4,294,967,295 faces"),
    "a.glb": (read_mesh, glb(TOO_MANY), "too large"),
    "copies.glb": (read_mesh, glb(limits.POINTS // 10, copies=11), "too large.* vertices"),
    "zeros.glb": (read_mesh, glb(3, spare=limits.POINTS), "too large"),
    "draco.glb": (read_mesh, glb(3, extensionsRequired=["KHR_draco_mesh_compression"]), "compressed with"),
    "mesh.npz": (read_mesh, npz(vertices=npy(TOO_MANY, 3), faces=npy(1, 3)), "too large"),
    "a.pcd": (read_cloud, pcd(TOO_MANY), "too large"),
    "wide.pcd": (read_cloud, pcd(1, values=10**9), "too large"),
    "packed.pcd": (read_cloud, pcd(limits.POINTS, unpacked=12 * limits.POINTS), "do not hold"),
    "short.pcd": (read_cloud, pcd(limits.POINTS, data="binary"), "promises"),
    "a.pts": (read_cloud, f"{TOO_MANY}\n1 2 3".encode(), "too large"),
    "a.npy": (read_cloud, npy(TOO_MANY, 3), "too large"),
    "short.npy": (read_cloud, npy(limits.POINTS, 3), "promises"),
    "a.npz": (read_cloud, npz(points=npy(TOO_MANY, 3)), "too large"),
    "motion.npz": (read_amass, npz(poses=npy(10**7, 72), trans=b"", mocap_framerate=b""), "promises"),
    "depth.npy": (read_depth, npy(8193, 8192), "too large.* pixels"),
    **{f"{side}.png": (read_depth, png(side), "too large.* pixels") for side in (8193, 12000, 60000)},
    "a.tif": (read_depth, tiff(8193), "too large.* pixels"),
}


def peak_bytes_while_refusing(read, path, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            read(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CLAIMS)
def test_a_large_claim_is_refused_before_allocating(tmp_path, name):
    read, content, cause = CLAIMS[name]
    (tmp_path / name).write_bytes(content)
    assert peak_bytes_while_refusing(read, tmp_path / name, f"{name}.*{cause}") < 2**23


@pytest.mark.parametrize(
    ("read", "name", "size"),
    [(read_mesh, "a.obj", limits.BYTES), (read_landmarks, "a.csv", limits.TEXT_BYTES)],
)
def test_a_large_file_is_refused_unread(tmp_path, read, name, size):
    with (tmp_path / name).open("wb") as file:
        file.truncate(size + 1)
    assert peak_bytes_while_refusing(read, tmp_path / name, f"{name} is too large") < 2**23


def test_an_archive_that_expands_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BYTES", 10**6)
    np.savez_compressed(tmp_path / "a.npz", points=np.zeros((10**5, 3)))
    assert peak_bytes_while_refusing(read_cloud, tmp_path / "a.npz", "too large") < 10**6


@pytest.mark.parametrize(
    "content", [b"Nr" + struct.pack("<I", 10**7) + b".", b"\x96" + struct.pack("<Q", 10**8) + b"."]
)
def test_a_pickles_memo_index_and_lengths_allocate_nothing(tmp_path, content):
    (tmp_path / "a.pkl").write_bytes(content)
    peak = peak_bytes_while_refusing(lambda path: read_pickled_arrays(path, "f"), tmp_path / "a.pkl", "it ")
    assert peak < 2**23


@pytest.mark.parametrize("read", [read_cloud, read_mesh, read_depth, read_amass, read_smpl])
@pytest.mark.parametrize("suffix", ["npy", "npz", "pkl"])
def test_no_reader_runs_a_pickle(tmp_path, read, suffix):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    array = np.full((3, 3), Touch())
    names = ("vertices", "faces", "depth", "poses", "trans", "mocap_framerate", "v_template")
    arrays = dict.fromkeys(names, array)
    contents = {
        "npy": written(np.save, array),
        "npz": written(np.savez, **arrays),
        "pkl": pickle.dumps(arrays),
    }
    (tmp_path / f"a.{suffix}").write_bytes(contents[suffix])
    with pytest.raises(ValueError):
        read(tmp_path / f"a.{suffix}")
    assert not (tmp_path / "ran").exists()
