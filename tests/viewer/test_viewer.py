import shutil
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest
import viser
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from meshattn.io.landmarks import write_landmarks
from meshattn.viewer.viewer import Viewer
from tests.cli.conftest import meshattn as meshattn
from tests.viewer.conftest import egg


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("", "body.npz"),
        ("preview.png", "body.npz"),
        ("b.png", "b.csv"),
        ("match.npz.inputs.json", "match.npz"),
    ],
)
def test_a_folder_or_any_file_in_it_opens(out, view, name, shown):
    for file in ("preview.png", "b.png", "joints.csv"):
        (out / file).write_text("frame,valid\n")
    choice = view(out / name).choice
    assert (choice.value, choice.options) == (shown, ("body.npz", "match.npz", "a.csv", "b.csv"))


def test_a_lost_scan_does_not_stop_the_others(out, view):
    (out / "body.npz").unlink()
    (out.parent / "scans" / "a.ply").unlink()
    viewer = view(out)
    assert viewer.choice.value == "b.csv"
    for name in ("a.csv", "b.csv"):
        viewer.choice.value = name
        viewer.refresh(0)
        assert ("is gone" in viewer.message.content) == (viewer.page is None) == (name == "a.csv")


def test_the_command_runs_until_it_is_interrupted(out, meshattn, monkeypatch):
    def interrupt(viewer, now):
        raise KeyboardInterrupt

    monkeypatch.setattr(Viewer, "refresh", interrupt)
    assert meshattn("view", out, "--port", 0).startswith("Open http://127.0.0.1:")


@pytest.mark.parametrize("name", ["body.npz", "match.npz", "a.csv.inputs.json"])
def test_a_file_that_is_cut_short_gets_one_line(out, meshattn, name):
    (out / name).write_bytes((out / name).read_bytes()[:-30])
    message = meshattn("view", out / name)
    assert message.startswith(f"meshattn: {out / name} ") and "\n" not in message


def test_nothing_to_show_or_no_viser(tmp_path, meshattn, monkeypatch):
    assert "no such file" in meshattn("view", tmp_path / "absent")
    assert "has no body.npz" in meshattn("view", tmp_path)
    monkeypatch.setitem(sys.modules, "viser", None)
    for name in [name for name in sys.modules if name.startswith("meshattn.viewer.")]:
        # The import below rebinds the package attribute, so it is restored too.
        monkeypatch.delattr(sys.modules["meshattn.viewer"], name.rpartition(".")[2])
        monkeypatch.delitem(sys.modules, name)
    assert 'pip install ".[view]"' in meshattn("view", tmp_path)


def test_page_and_websocket_require_token(out, view):
    viewer = view(out)
    origin, _, token = viewer.url.rpartition("/")

    def get_page(path):
        with closing(HTTPConnection("127.0.0.1", viewer.server.get_port(), timeout=30)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()

    def receive_message(path, client_origin=origin):
        url, protocol = origin.replace("http", "ws") + path, f"viser-v{viser.__version__}"
        with connect(url, origin=client_origin, subprotocols=[protocol], max_size=None, proxy=None) as client:
            return client.recv(30)

    assert viewer.server.get_host() == "127.0.0.1"
    assert len(token) >= 32 and token not in view(out).url
    assert b"<title>meshattn</title>" in get_page(f"/{token}")[1] and receive_message(f"/{token}")
    for path in ("/", "/index.html", f"/{token[:-1]}", f"/{token}x"):
        status, body = get_page(path)
        assert status == 403 and token.encode() not in body
        with pytest.raises(InvalidStatus, match="403"):
            receive_message(path)
    with pytest.raises(InvalidStatus, match="403"):
        receive_message(f"/{token}", "http://127.0.0.1:1")


def test_truncated_result_does_not_block_others(out, view):
    (out / "body.npz").write_bytes((out / "body.npz").read_bytes()[:-30])
    viewer = view(out)
    assert viewer.choice.value == "match.npz" and "body.npz is damaged" in viewer.message.content


def test_new_and_replaced_results_appear_without_restart(out, view):
    viewer = view(out / "a.csv")
    shutil.copy(out / "b.csv", out / "c.csv")
    write_landmarks(out / "a.csv", ["mole"], egg().vertices[:1])
    viewer.refresh(10)
    assert "c.csv" in viewer.choice.options and viewer.page.chosen.options == ("none", "1. mole")


def test_switching_results_keeps_frame(out, view):
    viewer = view(out)
    viewer.page.frame.value = 3
    for name in ("a.csv", "body.npz"):
        viewer.choice.value = name
        viewer.refresh(0)
    assert "Frame 3:" in viewer.page.status.content


def test_no_share_link_can_be_asked_for(out, view, monkeypatch):
    monkeypatch.setattr("viser._tunnel.ViserTunnel.__init__", lambda *_: pytest.fail("a tunnel was opened"))
    assert view(out).server.request_share_url() is None
