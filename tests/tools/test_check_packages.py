"""The check of the archives' contents can fail."""

import tarfile
import zipfile

from tools.check_packages import contents

TRACKED = {"csrc/knn/knn.cu", "meshattn/__init__.py", "meshattn/assets/net.safetensors"}


def test_a_wheel_with_missing_and_stray_files(tmp_path):
    wheel = tmp_path / "meshattn-1-cp311-cp311-linux_x86_64.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in ("meshattn/__init__.py", "meshattn/_C.new.so", "meshattn/_C.old.so", "csrc/knn/knn.cu"):
            archive.writestr(name, "")
    faults = {fault.removeprefix(f"{wheel.name} ") for fault in contents.wheel_faults(wheel, TRACKED)}
    assert faults >= {
        "lacks meshattn/py.typed",
        "lacks meshattn/assets/net.safetensors",
        "lacks meshattn-1.dist-info/licenses/NOTICE",
        "has a stray meshattn/_C.old.so",
        "has a stray csrc/knn/knn.cu",
    }
    assert not any("__init__" in fault or "_C.new" in fault for fault in faults)


def test_an_sdist_without_a_source(tmp_path):
    sdist = tmp_path / "meshattn-1.tar.gz"
    with tarfile.open(sdist, "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("meshattn-1/notes.txt"))
    faults = contents.sdist_faults(sdist, TRACKED)
    assert {f"{sdist.name} lacks csrc/knn/knn.cu", f"{sdist.name} has a stray notes.txt"} <= set(faults)


def test_every_asset_needs_a_credit():
    assert contents.uncredited_assets("body.npz", TRACKED)
    assert not contents.uncredited_assets("net.safetensors", TRACKED)
