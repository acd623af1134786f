import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from meshattn.training.trainer import NetworkTraining
from tests.cli.conftest import TORCHRUN

# After step 2, rank 1 sends a signal to torchrun, which forwards it to every rank, or to itself alone.
WORKER_SCRIPT = """
import os, signal, torch
from meshattn.cli.app import main
from meshattn.training.trainer import NetworkTraining

def send_signal(module, *_, **__):
    if module.global_step == 2:
        torch.save(module.network.state_dict(), module.run.out / f"rank{{module.global_rank}}.pt")
        if module.global_rank == 1:
            os.kill({target}, {number})

NetworkTraining.on_train_batch_end = send_signal
main()
"""


@pytest.mark.parametrize(
    ("command", "target", "number"),
    [("recovery", "os.getppid()", signal.SIGINT), ("scan-voting", "os.getpid()", signal.SIGTERM)],
)
def test_signal_under_torchrun_writes_checkpoint(motions, tmp_path, command, target, number):
    script, out = tmp_path / "worker.py", tmp_path / "run"
    script.write_text(WORKER_SCRIPT.format(target=target, number=int(number)))
    launcher = [*TORCHRUN, script, "train", command]
    result = subprocess.run(
        [*launcher, "--motions", motions, "--out", out, "--device=cpu", "--batch=1", "--steps=500"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore SIGINT
    )
    assert result.returncode != 0 and (out / "checkpoint.ckpt").exists(), result.stderr
    assert 2 < torch.load(out / "checkpoint.ckpt")["meshattn"]["steps"] < 500
    # The ranks render different data, so equal weights show that their gradients were averaged.
    torch.testing.assert_close(torch.load(out / "rank0.pt"), torch.load(out / "rank1.pt"), rtol=0, atol=0)


def test_ignored_sighup_does_not_stop_training(meshattn, motions, tmp_path, monkeypatch):
    monkeypatch.setattr(
        NetworkTraining, "on_train_batch_end", lambda *_, **__: signal.raise_signal(signal.SIGHUP)
    )
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        output = meshattn(
            "train", "recovery", "--motions", motions, "--out", tmp_path, "--batch=1", "--steps=3", "--json"
        )
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert json.loads(output)["steps"] == 3
