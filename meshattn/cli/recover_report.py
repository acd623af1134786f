"""What `meshattn recover` reports: the summary of a result, or the likely cause of an empty one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshattn.io.intrinsics import DEFAULT_DEPTH_SCALE
from meshattn.recovery.recording import Recording
from meshattn.recovery.result import Recovery
from meshattn.recovery.timeline import compute_frame_slots
from meshattn.recovery.units import InMetres
from meshattn.recovery.view import RANGES

_MIN_POINT_COUNT = 100
_MAX_LISTED_FRAMES = 10


def create_report(recording: Recording, result: Recovery, mirror: bool, seconds: float) -> dict[str, Any]:
    """Return the object that --json prints."""
    valid_count = int(result.valid.sum())
    return {
        "frames": len(recording),
        "valid_frames": valid_count,
        "people": result.people,
        "residual_mm": 1000 * float(np.median(result.residual[result.valid])),
        "seconds": seconds,
        "mirrored": mirror,
        "dropped_frames": int(compute_frame_slots(recording.timestamps)[-1]) + 1 - len(recording),
        "corrupt_frames": {
            recording.files[frame].name: reason for frame, reason in sorted(recording.corrupt_frames.items())
        },
    }


def format_report(report: Mapping[str, Any], has_resumed: bool, output_directory: Path) -> list[str]:
    """Return the lines of text for a report of `create_report`."""
    speed = (
        "going on from a stopped run"
        if has_resumed
        else f"at {report['frames'] / report['seconds']:.0f} frames a second"
    )
    lines = [
        f"Found a person in {report['valid_frames']} of {report['frames']} frames, {speed}, "
        f"assuming that the input is {'mirrored' if report['mirrored'] else 'not mirrored (see --mirror)'}.",
        f"Median distance from cloud to mesh: {report['residual_mm']:.1f} mm.",
    ]
    if report["people"] > 1:
        lines.append(
            f"Up to {report['people']} people were in view. This follows one of them; choose with --mask."
        )
    if report["dropped_frames"]:
        lines.append(
            f"Dropped frames, by the file names: {report['dropped_frames']}. The timestamps keep the gaps."
        )
    lines.append(f"Wrote {output_directory / 'body.npz'} and {output_directory / 'preview.png'}.")
    reasons = list(report["corrupt_frames"].values())
    lines += [f"Invalid frame: {reason}" for reason in reasons[:_MAX_LISTED_FRAMES]]
    if len(reasons) > _MAX_LISTED_FRAMES:
        lines.append(f"{len(reasons) - _MAX_LISTED_FRAMES} more frames could not be read; --json lists all.")
    return lines


def diagnose_empty_result(recording: Recording, converter: InMetres, has_background: bool) -> str:
    """Return the likely cause of finding nobody, from the largest of three frames."""
    frames = {0, len(recording) // 2, len(recording) - 1}
    cloud = max((converter(recording[frame], f"frame {frame}") for frame in frames), key=len)
    if len(cloud) < _MIN_POINT_COUNT:
        if recording.masks:
            return "--mask leaves almost no points; it must be black where depth is to be ignored"
        advice = "" if converter.units else ", or their extent fits no unit; give it with --units"
        return f"the frames have fewer than {_MIN_POINT_COUNT} valid points{advice}"

    if intrinsics := recording.intrinsics:
        scale = f"--depth-scale ({intrinsics.depth_scale or DEFAULT_DEPTH_SCALE:g} values per meter)"
        suspects = [
            scale,
            f"the intrinsics (fx = {intrinsics.fx:g}), which must be those of the depth images",
        ]
    else:
        scale = f"--units ({converter.units})"
        suspects = [scale]
    distance = float(cloud.norm(dim=1).median())
    if distance > RANGES[1] or (intrinsics and distance < RANGES[0]):
        return (
            f"the points' median distance is {distance:.3g} m, outside the range of {RANGES[0]} to "
            f"{RANGES[1]} m; check {scale}"
        )
    suspects += ["--mask"] * bool(recording.masks) + ["--background"] * has_background
    return f"if someone is in view within {RANGES[1]} m, check {' and '.join(suspects)}"
