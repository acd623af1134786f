"""An ablation's progress, and its scores so far, which also record what is finished."""

import json
from pathlib import Path
from typing import Any

from meshattn.io.atomic import replacing
from meshattn.training.trainer import Progress


def part_of(progress: Progress, index: int, count: int, name: str) -> Progress:
    """The progress of one of `count` equal runs, told as that of them all."""
    return lambda share, note: progress((index + share) / count, f"{name}, {note}")


class Scores:
    """`out`/ablations.json: the settings, and under `field` a score for each run."""

    def __init__(
        self,
        out: Path,
        settings: dict[str, Any],
        field: str,
        overwrite: bool,
        defaults: dict[str, Any] | None = None,
    ) -> None:
        """`defaults` holds the values of settings that older files lack."""
        self.path, self.settings, self.field = out / "ablations.json", json.loads(json.dumps(settings)), field
        self.finished: dict[str, Any] = {}
        if overwrite or not self.path.exists():
            return
        advice = "add --overwrite, or choose another --out"
        try:
            stored = (defaults or {}) | json.loads(self.path.read_bytes())
            self.finished = stored.pop(field)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise FileExistsError(f"{self.path} does not hold this ablation's scores; {advice}") from error
        for name in self.settings | stored:
            if stored.get(name) != (value := self.settings.get(name)):
                raise FileExistsError(
                    f"{self.path} was made with {name} {stored.get(name)}, not {value}; {advice}"
                )

    def add(self, name: str, score: Any) -> None:
        self.finished[name] = score
        with replacing(self.path) as partial:
            partial.write_text(json.dumps(self.settings | {self.field: self.finished}, indent=2))
