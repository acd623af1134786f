"""A random frame for a scan: any orientation and origin, in given units."""

import numpy as np
from scipy.spatial.transform import Rotation

from meshattn.synthetic.dice import Dice


class Placement:
    """Turns at random, shifts by about `size`, then multiplies by `scale`."""

    def __init__(self, dice: Dice, size: float, scale: float) -> None:
        self.rotation = Rotation.from_quat(dice.normal(4).tolist()).as_matrix()
        self.shift = size * np.array(dice.normal(3).tolist())
        self.scale = scale

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return (points @ self.rotation.T + self.shift) * self.scale
