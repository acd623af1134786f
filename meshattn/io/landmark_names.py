"""CAESAR's 73 landmark names, and the ways in which people spell them."""

import re
from difflib import SequenceMatcher
from functools import cache, lru_cache

# fmt: off
_HEAD_AND_TRUNK = (
    "Sellion", "Rt. Infraorbitale", "Lt. Infraorbitale", "Supramenton", "Rt. Tragion", "Rt. Gonion",
    "Lt. Tragion", "Lt. Gonion", "Nuchale", "Rt. Clavicale", "Suprasternale", "Lt. Clavicale",
    "Rt. Thelion/Bustpoint", "Lt. Thelion/Bustpoint", "Substernale", "Rt. 10th Rib", "Rt. ASIS",
    "Lt. 10th Rib", "Lt. ASIS", "Rt. Iliocristale", "Rt. Trochanterion", "Lt. Iliocristale",
    "Lt. Trochanterion", "Cervicale", "10th Rib Midspine", "Rt. PSIS", "Lt. PSIS", "Waist, Preferred, Post.",
)
_ARM = (
    "Acromion", "Axilla, Ant.", "Radial Styloid", "Axilla, Post.", "Olecranon", "Humeral Lateral Epicn",
    "Humeral Medial Epicn", "Radiale", "Metacarpal Phal. II", "Dactylion", "Ulnar Styloid",
    "Metacarpal Phal. V",
)
_LEG = (
    "Knee Crease", "Femoral Lateral Epicn", "Femoral Medial Epicn", "Metatarsal Phal. V", "Lateral Malleolus",
    "Medial Malleolus", "Sphyrion", "Metatarsal Phal. I", "Calcaneous, Post.", "Digit II",
)
# fmt: on
LEFT, RIGHT = "Lt. ", "Rt. "
CAESAR_NAMES = (
    *_HEAD_AND_TRUNK,
    *(side + name for limb in (_ARM, _LEG) for side in (RIGHT, LEFT) for name in limb),
    "Crotch",
)

_SYNONYMS = {
    "ant": "anterior",
    "post": "posterior",
    "epicn": "epicondyle epicond",
    "phal": "phalangeal phalanx",
    "calcaneous": "calcaneus",
    "10th": "10 tenth",
    "i": "1",
    "ii": "2",
    "v": "5",
}
_USUAL_WORD = {other: word for word, others in _SYNONYMS.items() for other in others.split()}
_SIDE_OF = {"l": LEFT, "lt": LEFT, "left": LEFT, "r": RIGHT, "rt": RIGHT, "right": RIGHT}


def twin_of(name: str) -> str:
    """The CAESAR name of the same landmark on the other side. On the midline that is its own."""
    for side, other in ((LEFT, RIGHT), (RIGHT, LEFT)):
        if name.startswith(side):
            return other + name.removeprefix(side)
    return name


def caesar_name(spelling: str) -> str:
    """The one of `CAESAR_NAMES` that is meant. Raises ValueError if that is none, or could be several."""
    if name := _run_together().get(_letters(spelling)):
        return name
    side, words = _parts(spelling)
    on_side = {name: _parts(name)[1] for name in CAESAR_NAMES if side in ("", _parts(name)[0])}
    meant = [name for name, full in on_side.items() if sorted(words) == sorted(full)] or [
        name for name, full in on_side.items() if _is_short_for(words, full)
    ]
    if len(meant) == 1 and _says_enough(words, on_side[meant[0]]):
        return meant[0]
    if len(meant) > 1:
        raise ValueError(f"{spelling!r} could be {' or '.join(map(repr, meant))}")
    nearest = max(
        on_side, key=lambda name: SequenceMatcher(None, " ".join(words), " ".join(on_side[name])).ratio()
    )
    raise ValueError(f"{spelling!r} is not one of the 73 CAESAR landmarks; the nearest name is {nearest!r}")


def _letters(spelling: str) -> str:
    return re.sub(r"[\W_]", "", spelling.lower())


@cache
def _run_together() -> dict[str, str]:
    """Names without gaps between their words, such as RASIS."""
    return {_letters(name): name for name in CAESAR_NAMES} | {
        word + _letters(name.removeprefix(side)): name
        for word, side in _SIDE_OF.items()
        for name in CAESAR_NAMES
        if name.startswith(side)
    }


@lru_cache(maxsize=512)
def _parts(spelling: str) -> tuple[str, list[str]]:
    """The side, wherever it stands, and the other words in their usual form."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", spelling).lower()
    # Thelion/Bustpoint is two names for one landmark, and either will do.
    spaced = re.sub(r"thelion[\W_]*b[ustpoin\s_]*(?![a-z])|bust[\W_]*point", "thelion ", spaced)
    words = [_USUAL_WORD.get(word, word) for word in re.findall(r"[^\W_]+", spaced)]
    side = next((word for word in words if word in _SIDE_OF), "")
    if side:
        words.remove(side)
    return _SIDE_OF.get(side, ""), words


def _is_short_for(words: list[str], full: list[str]) -> bool:
    return 0 < len(words) <= len(full) and all(map(str.startswith, full, words))


def _says_enough(words: list[str], full: list[str]) -> bool:
    """Digit I is another toe than Digit II, and a Knee is not a Knee Crease."""
    if words[-1] == "i":
        return "i" in full
    return len(words) > 1 or 2 * len(words[0]) >= len("".join(full))
