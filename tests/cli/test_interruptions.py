import json
import signal

import pytest

from meshattn.recovery import pipeline
from meshattn.training.trainer import NetworkTraining


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    hangup_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, hangup_handler)
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def train(meshattn, motions, tmp_path):
    command = "train", "scan-voting", "--motions", motions, "--out", tmp_path / "run", "--batch=1", "--json"
    return lambda *options: meshattn(*command, *options)


def test_a_full_disk_leaves_the_earlier_result_whole(meshattn, recording, tmp_path, file_size_limit):
    for name in ("body.npz", "preview.png", "obj/000007.obj"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("earlier")
    command, before = (
        ("recover", recording, "--out", tmp_path, "--export=obj", "--overwrite"),
        contents(tmp_path),
    )
    with file_size_limit(100_000):
        assert meshattn(*command) == f"meshattn: {tmp_path / 'body.npz'}: File too large"
    assert contents(tmp_path) == before


def test_a_failed_export_holds_back_the_files_before_it(meshattn, recording, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("numpy.savetxt", full_disk)
    message = meshattn("recover", recording, "--out", tmp_path, "--export=ply", "--export=csv")
    assert message == f"meshattn: {tmp_path / 'joints.csv'}: No space left on device"
    assert not list(tmp_path.iterdir())


def test_a_stopped_recovery_goes_on_unless_its_options_change(meshattn, recording, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_PART_FRAMES", 2)
    for options, expected in ([], "going on from a stopped run"), (["--clothing=1"], "frames a second"):
        command = "recover", recording, "--out", tmp_path / expected
        with monkeypatch.context() as patch:
            patch.setattr(pipeline._Job, "finish", lambda *_: signal.raise_signal(signal.SIGINT))
            assert meshattn(*command) == 130
        assert expected in meshattn(*command, *options)
        assert not list((tmp_path / expected).glob(".*"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_training_keeps_its_steps_and_says_it_was_stopped(train, monkeypatch, stop):
    with monkeypatch.context() as patch:
        patch.setattr(NetworkTraining, "on_train_batch_end", lambda *_, **__: signal.raise_signal(stop))
        assert train("--steps=3") == 128 + stop
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert json.loads(train("--steps=3", "--resume"))["steps"] == 3


def test_a_checkpoint_outlives_a_full_disk_and_divergence(train, tmp_path, file_size_limit, monkeypatch):
    def poison(module, *_, **__):
        next(module.network.parameters()).data.fill_(float("nan"))

    train("--steps=1")
    files = [tmp_path / "run" / name for name in ("scan_voting.safetensors", "checkpoint.ckpt")]
    before = [file.read_bytes() for file in files]
    assert "--resume or --overwrite" in train("--steps=2")
    with file_size_limit(len(before[0]) + 1000):
        assert train("--steps=2", "--resume") == f"meshattn: {files[1]}: File too large"
    with monkeypatch.context() as patch:
        patch.setattr(NetworkTraining, "on_train_batch_end", poison)
        assert "diverged" in train("--steps=2", "--resume")
    assert [file.read_bytes() for file in files] == before

    files[1].write_bytes(before[1][:1000])
    assert "checkpoint.ckpt is damaged" in train("--steps=2", "--resume")
    assert json.loads(train("--steps=2", "--overwrite"))["steps"] == 2
