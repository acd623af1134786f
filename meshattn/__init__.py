"""From 3D points to human bodies."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshattn.matching.locating import locate_landmarks
    from meshattn.matching.pipeline import Matcher, match
    from meshattn.matching.results import Landmarks, Match
    from meshattn.recovery.pipeline import recover
    from meshattn.recovery.recording import Recording
    from meshattn.recovery.result import Recovery
    from meshattn.recovery.tracker import Tracker

__all__ = [
    "Landmarks",
    "Match",
    "Matcher",
    "Recording",
    "Recovery",
    "Tracker",
    "locate_landmarks",
    "match",
    "recover",
]

# In a checkout this folder shadows the installed copy, which holds the compiled module.
__path__ = extend_path(__path__, __name__)

_MODULES = {
    "locate_landmarks": "matching.locating",
    "match": "matching.pipeline",
    "Matcher": "matching.pipeline",
    "Landmarks": "matching.results",
    "Match": "matching.results",
    "recover": "recovery.pipeline",
    "Recording": "recovery.recording",
    "Recovery": "recovery.result",
    "Tracker": "recovery.tracker",
}


def __getattr__(name: str) -> Any:
    """The models load on first use, so that the ops and the command line start quickly."""
    if name not in _MODULES:
        raise AttributeError(f"module 'meshattn' has no attribute {name!r}")
    return getattr(import_module(f"meshattn.{_MODULES[name]}"), name)
