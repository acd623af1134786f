"""Build the sdist and the wheel, check their contents, then install and run meshattn in several ways."""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tools.check_packages import contents
from tools.check_packages.installs import UV, Install, check_install

_CHECKOUT = Path(__file__).parents[2]
_INSTALL_NAMES = ("wheel", "sdist-no-nvcc", "git", "newest", "oldest")


def _describe_install(name: str, archive_directory: Path) -> Install:
    without_cuda = {"MESHATTN_CUDA": "OFF"}
    match name:
        case "wheel":
            return Install(str(next(archive_directory.glob("*.whl"))))
        case "sdist-no-nvcc":
            return Install(
                str(next(archive_directory.glob("*.tar.gz"))),
                # To CMake, a compiler that does not exist is the same as none.
                environment={"MESHATTN_CUDA": "AUTO", "CUDACXX": str(archive_directory / "no-nvcc")},
                expected_info={"cuda_kernels": "not built"},
            )
        case "git":
            return Install(f"git+{_CHECKOUT.as_uri()}", environment=without_cuda)
        case "newest":
            return Install(str(_CHECKOUT), "3.15", environment=without_cuda, expected_info={"python": "3.15"})
    return Install(
        f"{_CHECKOUT}[test]",
        "3.12",
        "torch==2.11.*",
        without_cuda,
        expected_info={"python": "3.12", "torch": "2.11"},
        pip_options=("--ignore-requires-python",),
        test_paths=("tests/integration/test_derivatives.py", "tests/ops/test_graph_breaks.py", "tests/nn"),
    )


def _build_archives(output_directory: Path, build_directory: Path | None) -> None:
    """Without `build_directory`, the wheel is built from the sdist, in isolation."""
    command = [*UV, "build", "--python", sys.executable, "--out-dir", str(output_directory)]
    if build_directory:
        command += [
            "--sdist",
            "--wheel",
            "--no-build-isolation",
            f"--config-setting=build-dir={build_directory}",
        ]
    subprocess.run(command, cwd=_CHECKOUT, check=True)


def _check_archives(directory: Path) -> None:
    (sdist,), (wheel,) = directory.glob("*.tar.gz"), directory.glob("*.whl")
    tracked = contents.tracked_files(_CHECKOUT)
    errors = contents.sdist_faults(sdist, tracked) + contents.wheel_faults(wheel, tracked)
    errors += contents.uncredited_assets((_CHECKOUT / "NOTICE").read_text(), tracked)
    if errors:
        sys.exit("\n".join(errors))
    for archive in (sdist, wheel):
        print(f"{archive.name}: {archive.stat().st_size / 1e6:.1f} MB, contents as expected", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.check_packages", description=__doc__)
    add = parser.add_argument
    add("--installs", nargs="*", choices=_INSTALL_NAMES, default=_INSTALL_NAMES, help="default: all")
    add("--build-directory", type=Path, help="compile here, with this environment's build tools")
    arguments = parser.parse_args()
    with TemporaryDirectory() as archive_directory:
        if not arguments.installs or {"wheel", "sdist-no-nvcc"} & set(arguments.installs):
            _build_archives(Path(archive_directory), arguments.build_directory)
            _check_archives(Path(archive_directory))
        for name in arguments.installs:
            print(f"\n== {name}", flush=True)
            with TemporaryDirectory() as directory:
                install = _describe_install(name, Path(archive_directory))
                check_install(install, _CHECKOUT, Path(directory).resolve())


if __name__ == "__main__":
    main()
