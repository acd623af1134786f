"""The body model and motion for it."""

from meshattn.body.model import Body, PosedBody
from meshattn.body.skeleton import JOINT_NAMES, PARENTS

__all__ = ["JOINT_NAMES", "PARENTS", "Body", "PosedBody"]
