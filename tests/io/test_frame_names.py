from pathlib import Path

import numpy as np
import pytest

from meshattn.io.frame_names import select_frame_series

TIMES = [0, 0.033, 0.067, 0.1, 0.133, 1.0]


def select_series(stems):
    return select_frame_series([Path(f"{stem}.png") for stem in sorted(stems)])


@pytest.mark.parametrize(
    "format_name",
    [
        lambda time: f"depth_{1700000000 + time}",
        lambda time: f"depth_{1700000000 + time:.13g}",
        lambda time: f"{1700000000 + time:.6f}",
        lambda time: f"{time}",
        lambda time: f"t={time:.3f}s",
        lambda time: f"depth{time:.3f}",
        lambda time: f"cam2_{1700000000000 + round(1000 * time)}",
        lambda time: f"{1700000000 * 10**9 + round(1e9 * time)}",
        lambda time: f"_Depth_{1700000000000 + 1000 * time:.14f}",
        lambda time: f"_Depth_{52000 + 1000 * time:.3f}",
        lambda time: f"depth_{200000 + round(1e6 * time)}",
        lambda time: f"depth_{round(1000 * time)}",
        lambda time: f"{1700000000 + int(time)}_{round(time % 1 * 1e9)}",
        lambda time: f"{1700000000 + int(time)}-{round(time % 1 * 1000):03}",
        lambda time: f"{TIMES.index(time):04}_{1700000000 + time}",
        lambda time: f"d-{1700000000 + time}-{hash(time) % 99991}",
        lambda time: f"2024-03-05T10-15-{30 + time:g}",
        lambda time: f"2024-03-05T10:15:{30 + time:g}Z",
        lambda time: f"2024-03-05 10:15:{30 + time:g}+01:00",
        lambda time: f"2024-03-05T10:15:{30 + time:g}-05:00",
        lambda time: f"depth_20240305T1015{30 + time:g}",
        lambda time: f"20240305_1015{30 + int(time)}_{round(time % 1 * 1e6):06}",
        lambda time: f"202403051015{30 + int(time)}{round(time % 1 * 1000):03}",
        lambda time: f"10-15-{30 + int(time)}-{round(time % 1 * 1000):03}",
        lambda time: f"10-15-{30 + int(time)}-{round(time % 1 * 10000):04}",
        lambda time: f"10.15.{30 + time:.3f}",
    ],
)
def test_timestamps_in_names_give_order_and_seconds(format_name):
    stems = list(map(format_name, TIMES))
    series = select_series(stems)
    assert [file.stem for file in series.files] == stems and series.has_timestamps
    np.testing.assert_allclose(series.positions - series.positions[0], TIMES, atol=1e-6)


def test_timestamps_cross_midnight_and_utc_offsets():
    stems = ["2024-12-31T23:59:59.9Z", "2025-01-01T01:00:00+01:00", "2025-01-01T00:00:00.1Z"]
    np.testing.assert_allclose(select_series(stems).positions - 1735689600, [-0.1, 0, 0.1], atol=1e-6)


@pytest.mark.parametrize("numbers", [[8, 9, 10, 11, 60, 61], [0, 10, 20, 30, 50, 100], [3, 17, 50, 93, 200]])
@pytest.mark.parametrize(
    "pattern",
    ["{:06}", "frame{}", "take1.{}", "shot_010.{:04}", "cam0_{}_640x480", "frame ({})", "S001C002_{:08}"],
)
def test_frame_numbers_are_kept(pattern, numbers):
    if "." in pattern and np.median(np.diff(numbers)) > 1:
        pattern = pattern.replace(".", "_")
    series = select_series(map(pattern.format, numbers))
    assert series.positions.tolist() == numbers and not series.has_timestamps


def test_counter_after_a_start_time_is_a_frame_number():
    series = select_series(f"20240305_101530_{number:04}" for number in (1, 2, 3, 9))
    assert series.positions.tolist() == [1, 2, 3, 9] and not series.has_timestamps


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["cam0_000", "cam0_001"], ["cam1_000", "cam1_001"]),
        (["cam0_000"], ["cam1_000"]),
        (["000_0", "001_0", "002_0"], ["000_1", "001_1", "002_1"]),
        (["take1_0", "take1_1", "take1_2"], ["take2_3", "take2_4"]),
        (["take1.1", "take1.2", "take1.3"], ["take2.1", "take2.2"]),
        (["k1_1700000000.01", "k1_1700000000.04"], ["k2_1700000000.02", "k2_1700000000.05"]),
        (["20240305_101530_001", "20240305_101530_002"], ["20240305_111500_001", "20240305_111500_002"]),
        (["left_0", "left_1"], ["right_0", "right_1"]),
        (["01"], ["1"]),
    ],
)
def test_two_series_raise_an_error_that_names_both(first, second):
    with pytest.raises(
        ValueError, match=f"more than one series of frames, such as {first[0]}.png and {second[0]}"
    ):
        select_series(first + second)
