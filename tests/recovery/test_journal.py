import numpy as np
import pytest

from meshattn import recover
from meshattn.recovery import pipeline
from meshattn.recovery.journal import Journal


@pytest.mark.parametrize("fit", [True, False])
def test_an_interrupted_recovery_goes_on_to_the_same_result(network, clouds, tmp_path, monkeypatch, fit):
    for name in ("_PART_FRAMES", "_CPU_PREDICTION_BATCH_SIZE", "_CPU_FIT_BATCH_SIZE", "_SHAPE_FRAMES"):
        monkeypatch.setattr(pipeline, name, 2)
    frames, journal, shares = [*clouds[:2], np.empty((0, 3)), *clouds[3:6]], Journal(tmp_path, []), []

    def run(stop=2):
        def progress(share):
            if share > stop:
                raise KeyboardInterrupt
            shares.append(share)

        return recover(frames, fit=fit, weights=network, journal=journal, progress=progress)

    for stop in (0.2, 0.7):
        with pytest.raises(KeyboardInterrupt):
            run(stop)
    resumed = run()
    assert len(shares) == 3 + 3 + 1  # no part was made twice
    (tmp_path / "guessed-2.npz").write_bytes(b"damaged")
    repaired, whole = run(), recover(frames, fit=fit, weights=network)
    np.testing.assert_equal(vars(resumed), vars(whole))
    np.testing.assert_equal(vars(repaired), vars(whole))


def test_parts_from_other_inputs_or_settings_are_not_used(tmp_path):
    frame = tmp_path / "frame"
    frame.write_text("one")
    Journal(tmp_path / "parts", [frame], 1).save("part", {"value": 7})
    assert Journal(tmp_path / "parts", [frame], 1).load("part")["value"] == 7
    assert Journal(tmp_path / "parts", [frame], 2).load("part") is None
    frame.write_text("another")
    assert Journal(tmp_path / "parts", [frame], 1).load("part") is None
