import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import pytest

from meshattn.cli.app import main
from meshattn.synthetic.demo import demo_bodies, film_room, save_recording
from tests.body.cmu_files import T_POSE, write_clip

TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)


@pytest.fixture
def meshattn(monkeypatch, capsys):
    def run(*arguments):
        """The printed text, or the error's."""
        monkeypatch.setattr(sys, "argv", ["meshattn", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code or capsys.readouterr().out

    return run


@pytest.fixture
def torchrun():
    def run(*arguments):
        command = [*TORCHRUN, "-m", "meshattn", *arguments]
        return subprocess.run(
            command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True
        )

    return run


@pytest.fixture
def file_size_limit():
    """Writes past it fail as they do on a full disk."""

    @contextmanager
    def limit(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit


@pytest.fixture(scope="module")
def recording(body, tmp_path_factory):
    folder, depth = tmp_path_factory.mktemp("recording"), film_room(demo_bodies(body, 3), body.faces)
    depth[1] = 0
    save_recording(folder, depth)
    return folder


@pytest.fixture
def motions(tmp_path):
    (tmp_path / "motions").mkdir()
    write_clip(tmp_path / "motions" / "still.bvh", [T_POSE] * 4, fps=30)
    return tmp_path / "motions"
