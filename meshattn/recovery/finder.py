"""Following one person through the frames of a scene."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from meshattn.recovery.scene import Candidate

_LARGEST_MOVE = 0.5
_REMEMBERED_FRAMES = 90
# A verdict is reviewed after this many frames, or once its subject has changed size by this share.
_VERDICT_FRAMES, _VERDICT_CHANGE = 30, 0.35
_SEARCH_FRAMES = 3  # the same while nobody is in view, so that one wrong verdict soon passes


@dataclass(frozen=True)
class _Track:
    center: Sequence[float]
    judged_size: int = 0
    frames_since_judged: int = 0
    frames_unseen: int = 0
    body_size: float = 0
    role: Literal["followed", "bystander", ""] = ""

    @property
    def is_person(self) -> bool:
        return self.body_size > 0


class PersonFinder:
    """Picks the largest person in view, and stays with them. Those seen beside them are never picked.

    Attributes:
        people: The most people seen in one frame.
    """

    def __init__(self, judge: Callable[[list[Candidate]], list[float]]) -> None:
        """`judge` gives the share of each candidate that is a body, or 0 if it holds none."""
        self.judge, self.people = judge, 0
        self._tracks: list[_Track] = []
        self._unseen: list[_Track] = []

    def select_person(self, candidates: list[Candidate]) -> Candidate | None:
        """Select the followed person among the next frame's candidates."""
        self._inherit(candidates)
        tracks = self._tracks
        # Where several people are about, a newcomer is not taken for the one who has just gone out of view.
        is_awaited = self.people > 1 and any(track.role == "followed" for track in self._unseen)
        if len(tracks) == 1 and tracks[0].role != "bystander" and not is_awaited:
            # With nothing to choose between, the verdict is left to the pass that makes the mesh.
            tracks[0] = _Track(tracks[0].center)
            return self._follow(0, candidates)

        self._review(candidates)
        people = [index for index, track in enumerate(tracks) if track.is_person]
        self.people = max(self.people, len(people))
        eligible = [index for index in people if tracks[index].role != "bystander"]
        if is_awaited or not eligible:
            return None
        chosen = max(eligible, key=lambda index: (tracks[index].role == "followed", tracks[index].body_size))
        return self._follow(chosen, candidates)

    def _follow(self, chosen: int, candidates: list[Candidate]) -> Candidate:
        for index, track in enumerate(self._tracks):
            is_other = track.role == "bystander" or track.is_person
            self._tracks[index] = replace(track, role="bystander" if is_other else "")
        self._tracks[chosen] = replace(self._tracks[chosen], role="followed")
        self._unseen = [track for track in self._unseen if track.role != "followed"]
        return candidates[chosen]

    def _inherit(self, candidates: list[Candidate]) -> None:
        """Pairs candidates with earlier tracks, nearest first, and remembers the people left over."""
        earlier = dict(enumerate(self._tracks + self._unseen))
        tracks = [_Track(candidate.center) for candidate in candidates]
        unpaired = set(range(len(tracks)))
        moves = sorted(
            (math.dist(candidate.center, track.center), new, old)
            for new, candidate in enumerate(candidates)
            for old, track in earlier.items()
        )
        for distance, new, old in moves:
            if distance < _LARGEST_MOVE and new in unpaired and old in earlier:
                unpaired.remove(new)
                track = earlier.pop(old)
                age = track.frames_since_judged + 1
                tracks[new] = replace(
                    track, center=tracks[new].center, frames_since_judged=age, frames_unseen=0
                )
        self._tracks = tracks
        self._unseen = [
            replace(track, frames_unseen=track.frames_unseen + 1)
            for track in earlier.values()
            if track.role and track.frames_unseen < _REMEMBERED_FRAMES
        ]

    def _review(self, candidates: list[Candidate]) -> None:
        tracks, sizes = self._tracks, [candidate.size for candidate in candidates]
        lifetime = _VERDICT_FRAMES if any(track.is_person for track in tracks) else _SEARCH_FRAMES
        due = [
            index
            for index, track in enumerate(tracks)
            if track.frames_since_judged >= lifetime
            or abs(sizes[index] - track.judged_size) > _VERDICT_CHANGE * sizes[index]
            or (track.role == "followed" and not track.is_person)
        ]
        shares = self.judge([candidates[index] for index in due]) if due else []
        for index, share in zip(due, shares, strict=True):
            body_size = share * sizes[index]
            tracks[index] = replace(
                tracks[index], judged_size=sizes[index], frames_since_judged=0, body_size=body_size
            )
