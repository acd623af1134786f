"""Body models in the .pkl and .npz layouts of SMPL and SMPL+H."""

from pathlib import Path

import numpy as np

from meshattn.io.inert_pickle import read_pickled_arrays
from meshattn.io.npz import open_npz

REQUIRED_ARRAYS = ("v_template", "shapedirs", "weights", "J_regressor", "kintree_table", "f")
_ARRAYS = (*REQUIRED_ARRAYS, "posedirs", "mirror")
# SMPL 1.1 has 300. The solver's cost grows with each, and the later ones are finer than depth cameras see.
_MOST_SHAPES = 20
_OTHER_MODELS = {55: "SMPL-X", 16: "MANO", 5: "FLAME"}
_SMPLH_JOINTS, _SHARED_JOINTS, _WRISTS = 52, 22, [20, 21]


def read_smpl(path: str | Path) -> dict[str, np.ndarray]:
    """A model's arrays, dense and under SMPL's names, with 24 joints and at most 20 shape components."""
    if Path(path).suffix.lower() == ".pkl":
        arrays = read_pickled_arrays(path, _ARRAYS)
    else:
        with open_npz(path) as file:
            arrays = {key: file[key] for key in file if key in _ARRAYS or key.startswith("level")}
    if missing := [key for key in REQUIRED_ARRAYS if key not in arrays]:
        raise ValueError(f"missing arrays: {', '.join(missing)}")
    joints = arrays["kintree_table"].size // 2
    if joints in _OTHER_MODELS:
        raise ValueError(f"it has the {joints} joints of {_OTHER_MODELS[joints]}; use SMPL or SMPL+H")
    try:
        arrays["shapedirs"] = arrays["shapedirs"][:, :, :_MOST_SHAPES]
        return _without_fingers(arrays) if joints == _SMPLH_JOINTS else arrays
    except IndexError as error:
        raise ValueError(f"its arrays do not have SMPL's dimensions: {error}") from error


def _without_fingers(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """SMPL+H with flat hands that follow the wrists. The hand joints sit at the knuckles and move nothing."""
    weights, regressor = arrays["weights"], arrays["J_regressor"]
    # Each hand has three joints for each of four fingers, then three for the thumb.
    fingers = np.arange(_SHARED_JOINTS, _SMPLH_JOINTS).reshape(2, 15)
    folded = np.pad(weights[:, :_SHARED_JOINTS], ((0, 0), (0, 2)))
    folded[:, _WRISTS] += weights[:, fingers].sum(2)
    hands = np.array([_WRISTS, [_SHARED_JOINTS, _SHARED_JOINTS + 1]])
    result = arrays | {
        "weights": folded,
        "J_regressor": np.concatenate([regressor[:_SHARED_JOINTS], regressor[fingers[:, :12:3]].mean(1)]),
        "kintree_table": np.concatenate([arrays["kintree_table"][:, :_SHARED_JOINTS], hands], 1),
    }
    if "posedirs" in arrays:
        shared = arrays["posedirs"][:, :, : 9 * (_SHARED_JOINTS - 1)]
        result["posedirs"] = np.pad(shared, ((0, 0), (0, 0), (0, 9 * 2)))
    return result
