"""The note beside a result that says which inputs it came from.

Each result has its own, so that runs and ranks which share a folder never write to the same file.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from meshattn.io.atomic import replacing

NOTE_SUFFIX = ".inputs.json"


class Note(NamedTuple):
    places: dict[str, list[Path]]  # for each input, where it may be now
    facts: dict[str, Any]


@contextmanager
def noting_inputs(result: Path, inputs: Mapping[str, Path | None], **facts: Any) -> Iterator[None]:
    """Around the writing of `result`: the note appears only if that succeeds."""
    # The relative path survives moving the result with its inputs, the absolute one moving it alone.
    paths = {
        role: [os.path.relpath(path.resolve(), result.parent.resolve()), str(path.resolve())]
        for role, path in inputs.items()
        if path is not None
    }
    with replacing(_note_path(result)) as partial:
        partial.write_text(json.dumps({"paths": paths, **facts}) + "\n")
        yield


def read_note(result: Path) -> Note:
    """It is empty for a result that has none."""
    path = _note_path(result)
    if not path.exists():
        return Note({}, {})
    try:
        facts = json.loads(path.read_bytes())
        paths = facts.pop("paths").items()
        return Note({role: [result.parent / place for place in places] for role, places in paths}, facts)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error}); delete it, and name the inputs instead") from error


def frames_digest(files: Sequence[Path]) -> str:
    """Tells recordings apart by their length and three frames, so that it is quick for any length."""
    content = hashlib.sha256(str(len(files)).encode())
    for file in (files[0], files[len(files) // 2], files[-1]):
        content.update(file.read_bytes())
    return content.hexdigest()


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _note_path(result: Path) -> Path:
    return result.with_name(result.name + NOTE_SUFFIX)
