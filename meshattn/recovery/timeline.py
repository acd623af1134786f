"""Frame intervals and gaps, derived from a recording's timestamps."""

import numpy as np

DEFAULT_FRAME_RATE = 30.0
_MAX_INTERVAL_RATIO = 1.5  # to the median interval; a longer one contains a dropped frame
_MAX_INTERVAL = 0.5  # seconds; poses further apart are unrelated
_MAX_ADDED_SAMPLES = 200_000  # about two hours at 30 frames per second


def compute_frame_interval(timestamps: np.ndarray) -> float:
    """Return the mean interval in seconds between frames with no dropped frame between them."""
    intervals = np.diff(timestamps)
    if not len(intervals):
        return 1 / DEFAULT_FRAME_RATE
    median = np.quantile(intervals, 0.5, method="lower")
    return float(intervals[intervals <= _MAX_INTERVAL_RATIO * median].mean())


def compute_frame_slots(timestamps: np.ndarray) -> np.ndarray:
    """Return each frame's index (T,) in a sequence that starts at 0 and also counts the dropped frames."""
    steps = np.floor(np.diff(timestamps) / compute_frame_interval(timestamps) + 0.5).clip(1)
    return np.concatenate([[0], steps.cumsum()]).astype(np.int64)


def compute_continuity(timestamps: np.ndarray) -> np.ndarray:
    """Return a mask (T,) that is False at frame 0 and after a gap."""
    is_adjacent = (np.diff(compute_frame_slots(timestamps)) == 1) & (np.diff(timestamps) <= _MAX_INTERVAL)
    return np.concatenate([[False], is_adjacent])


def compute_sample_times(timestamps: np.ndarray, frame_rate: float) -> np.ndarray:
    """Return uniform times at `frame_rate`, in seconds from the first timestamp to the last."""
    duration = timestamps[-1] - timestamps[0]
    sample_count = round(duration * frame_rate) + 1
    if sample_count > len(timestamps) + _MAX_ADDED_SAMPLES:
        raise ValueError(
            f"the {len(timestamps)} frames span {duration:,.0f} s, which takes {sample_count:,} samples at "
            f"{frame_rate:g} frames per second; split the recording at its gaps, or lower --fps"
        )
    return np.arange(sample_count) / frame_rate
