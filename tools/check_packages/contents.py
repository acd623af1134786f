"""What the wheel and the sdist must hold: the files that git tracks, and nothing else."""

import subprocess
import tarfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

# Named here too, so that losing one from the repository is noticed.
_PACKAGE = {"meshattn/py.typed", "meshattn/_C.pyi", "meshattn/assets/body.npz"}
_LEGAL = {"LICENSE", "NOTICE"}
_WHEEL_METADATA = {"METADATA", "WHEEL", "RECORD", "entry_points.txt", *(f"licenses/{x}" for x in _LEGAL)}


def tracked_files(checkout: Path) -> set[str]:
    return set(subprocess.check_output(["git", "ls-files"], cwd=checkout, text=True).splitlines())


def sdist_faults(sdist: Path, tracked: set[str]) -> list[str]:
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if not member.isdir()}
    return _differences(sdist, names, tracked | _PACKAGE | _LEGAL | {"PKG-INFO"})


def wheel_faults(wheel: Path, tracked: set[str]) -> list[str]:
    metadata = "-".join(wheel.name.split("-")[:2]) + ".dist-info"
    with zipfile.ZipFile(wheel) as archive:
        names = {member.filename for member in archive.infolist() if not member.is_dir()}
    package = {name for name in tracked if name.startswith("meshattn/")} | _PACKAGE
    patterns = {"meshattn/_C.*.so", *(f"{metadata}/{name}" for name in _WHEEL_METADATA)}
    return _differences(wheel, names, package | patterns)


def uncredited_assets(notice: str, tracked: set[str]) -> list[str]:
    assets = [name for name in sorted(tracked) if name.startswith("meshattn/assets/")]
    return [f"NOTICE does not mention {name}" for name in assets if Path(name).name not in notice]


def _differences(archive: Path, names: set[str], patterns: set[str]) -> list[str]:
    """Each pattern accounts for one file."""
    stray, faults = names - patterns, []
    for pattern in sorted(patterns - names):
        matches = sorted(name for name in stray if fnmatch(name, pattern))
        if matches:
            stray.remove(matches[0])
        else:
            faults.append(f"{archive.name} lacks {pattern}")
    return faults + [f"{archive.name} has a stray {name}" for name in sorted(stray)]
