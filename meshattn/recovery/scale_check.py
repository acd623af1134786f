"""Detection of a wrong depth scale or unit, under which a body can still fit one limb of a giant."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from meshattn.io.intrinsics import DEFAULT_DEPTH_SCALE
from meshattn.recovery.recording import Recording
from meshattn.recovery.units import METERS_PER_UNIT, Cloud, InMetres
from meshattn.recovery.view import View, find_view

_ALTERNATIVE_DEPTH_SCALES = (2000, 4000, 5000, 8000, 10000)
_CONCLUSIVE_SCORE = 0.88  # above every score of a partial fit at a wrong scale
_MIN_ALTERNATIVE_SCORE = 0.7
_MIN_SCORE_GAIN = 0.1
_EXTENT_RANGE = (1, 40)  # meters; the diagonal of a cloud that can contain a person


def check_input_scale(
    clouds: Sequence[Cloud] | np.ndarray | Tensor | Recording,
    valid: np.ndarray,
    converter: InMetres,
    view: View,
    score_cloud: Callable[[Tensor], float],
) -> None:
    """Raise ValueError if the scale was assumed and a body fits clearly better at another common one.

    Args:
        clouds: The input of `recover`.
        valid: (T,) the frames in which a person was found at the assumed scale.
        converter: Converts `clouds` to meters at the assumed scale.
        view: The camera transform at the assumed scale.
        score_cloud: Scores the best body in a CPU cloud in the camera's frame, from 0 to 1.
    """
    intrinsics = clouds.intrinsics if isinstance(clouds, Recording) else None
    if intrinsics is not None and intrinsics.depth_scale is None:
        assumption = f"no depth scale is stated, so {DEFAULT_DEPTH_SCALE} values per meter were assumed"
        factors = {
            f"--depth-scale {scale}": DEFAULT_DEPTH_SCALE / scale for scale in _ALTERNATIVE_DEPTH_SCALES
        }
        option = "--depth-scale"
    elif intrinsics is None and converter.is_inferred and converter.units:
        assumption = f"the clouds' unit was inferred to be {converter.units}"
        factors = {
            f"--units {unit}": scale / METERS_PER_UNIT[converter.units]
            for unit, scale in METERS_PER_UNIT.items()
        }
        option = "--units"
    else:
        return

    frames = np.flatnonzero(valid) if valid.any() else np.arange(len(valid))
    frame = int(frames[len(frames) // 2])
    cloud = converter(clouds[frame], f"clouds[{frame}]")
    if not len(cloud):
        return
    low, high = cloud[:: len(cloud) // 1000 + 1].quantile(cloud.new_tensor([0.01, 0.99]), dim=0)
    factors = {
        name: factor
        for name, factor in factors.items()
        # An enlarged person also gives partial fits, so larger scales count only if nobody was found.
        if (factor < 1 or (factor > 1 and not valid.any()))
        and _EXTENT_RANGE[0] <= factor * float((high - low).norm()) <= _EXTENT_RANGE[1]
    }
    if not factors or (assumed_score := score_cloud(view.to_camera(cloud))) >= _CONCLUSIVE_SCORE:
        return

    scores = {}
    for name, factor in factors.items():
        scaled_view = find_view([factor * cloud], score_cloud, intrinsics is not None)
        scores[name] = score_cloud(scaled_view.to_camera(factor * cloud)) if scaled_view else 0
    best_name = max(scores, key=scores.__getitem__)
    if scores[best_name] >= max(_MIN_ALTERNATIVE_SCORE, assumed_score + _MIN_SCORE_GAIN):
        raise ValueError(
            f"{assumption}, but a body fits frame {frame} better with {best_name} "
            f"(score {scores[best_name]:.2f} against {assumed_score:.2f}); give the true value with {option}"
        )
