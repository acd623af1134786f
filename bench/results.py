"""What a run stores."""

import json
import platform
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import torch

from meshattn.ops import native

OURS = "meshattn"
AGREES, DISAGREES, FAILED, NOT_INSTALLED = "agrees", "disagrees", "failed", "not installed"
CUT_OFF = "cut off"
MISSING = "missing"  # installed, but its import fails
GROUPS = MAIN, MODELS, OTHER, HELD_OUT, COMPAT, LIMITS, OVERHEAD, GROWTH = (
    "main",
    "models",
    "other",
    "held-out",
    "compat",
    "memory",
    "overhead",
    "growth",
)
_PACKAGES = (
    "torch",
    "numpy",
    "scipy",
    "triton",
    "torch-quickfps",
    "fpsample",
    "torch-fps",
    "torch-geometric",
    "pytorch3d",
    "pointnet2-ops",
    "frnn",
    "flash-sinkhorn",
)


@dataclass
class Entry:
    """One contender on one workload."""

    name: str
    status: str
    setting: str = ""
    note: str = ""
    samples_ms: list[float] = field(default_factory=list)
    peak_bytes: int | None = None  # None where it was not measured

    @property
    def ms(self) -> float:
        return median(self.samples_ms)

    @property
    def counts(self) -> bool:
        return self.status == AGREES and bool(self.samples_ms)


@dataclass(frozen=True)
class Target:
    speedup: float | None = None  # at least; the others are upper bounds
    memory_share: float | None = None  # of the fastest rival's
    ms: float | None = None
    megabytes: float | None = None


@dataclass(frozen=True)
class Floor:
    bytes: int
    multiply_adds: int
    bytes_per_second: int
    multiply_adds_per_second: int

    @property
    def bounds_ms(self) -> dict[str, float]:
        return {
            "bytes": 1000 * self.bytes / self.bytes_per_second,
            "FMA": 1000 * self.multiply_adds / self.multiply_adds_per_second,
        }


@dataclass
class Row:
    op: str
    size: str
    passes: str
    ours: Entry
    variants: list[Entry]
    rivals: list[Entry]
    group: str = MAIN
    target: Target | None = None
    floor: Floor | None = None
    tenfold: str = ""  # the size of the row that is ten times as large

    @property
    def meets_target(self) -> bool:
        """A figure that was not measured meets nothing."""
        if self.target is None or not self.ours.counts:
            return False
        rival, memory = self.fastest_rival, self.ours.peak_bytes
        share = memory / rival.peak_bytes if memory is not None and rival and rival.peak_bytes else None
        at_most = [
            (share, self.target.memory_share),
            (self.ours.ms, self.target.ms),
            (None if memory is None else memory / 1e6, self.target.megabytes),
        ]
        is_within = all(limit is None or (value is not None and value <= limit) for value, limit in at_most)
        return is_within and (self.speedup or 0) >= (self.target.speedup or 0)

    @property
    def fastest_rival(self) -> Entry | None:
        return min((rival for rival in self.rivals if rival.counts), key=lambda rival: rival.ms, default=None)

    @property
    def speedup(self) -> float | None:
        rival = self.fastest_rival
        return rival.ms / self.ours.ms if rival and self.ours.counts else None

    @property
    def is_correct(self) -> bool:
        """A forced variant may refuse a size, but no path of ours may give a wrong answer."""
        return self.ours.status == AGREES and all(variant.status != DISAGREES for variant in self.variants)


@dataclass
class Results:
    command: str
    date: str
    device: str
    hardware: str
    threads: int
    versions: dict[str, str]
    rows: list[Row]
    reruns: list[str] = field(default_factory=list)  # later commands that replaced some rows

    @classmethod
    def start(cls, command: str, device: torch.device) -> "Results":
        versions = {"python": platform.python_version(), "compiler": native.extension.compiler}
        for package in _PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        hardware = f"{_processor()} ({native.cpu_targets()[-1]})"
        if device.type == "cuda":
            hardware = f"{torch.cuda.get_device_name(device)}, {hardware}"
            versions["nvcc"] = native.extension.cuda_compiler
        return cls(command, str(date.today()), device.type, hardware, torch.get_num_threads(), versions, [])

    def continued_by(self, rerun: "Results") -> "Results":
        """These rows, for a later run on the same machine to replace some of."""
        for name in ("hardware", "threads", "versions"):
            if getattr(self, name) != getattr(rerun, name):
                raise ValueError(
                    f"the stored results have {name} {getattr(self, name)}, not {getattr(rerun, name)}"
                )
        return replace(self, reruns=[*self.reruns, rerun.command])

    def put(self, row: Row) -> None:
        """Replace the row that measures the same thing, or a failure to set it up, or else add it."""
        for place, old in enumerate(self.rows):
            if (old.op, old.group, old.size) == (row.op, row.group, row.size) and old.passes in (
                row.passes,
                "",
            ):
                self.rows[place] = row
                return
        self.rows.append(row)

    def save(self, path: Path) -> None:
        """A line for each row, and in one step, so that an interrupted run leaves a whole file."""
        heading = asdict(self)
        rows = ",\n".join(map(json.dumps, heading.pop("rows")))
        unfinished = path.with_suffix(".partial")
        unfinished.write_text(f'{json.dumps(heading)[:-1]}, "rows": [\n{rows}\n]}}\n')
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            stored = json.loads(path.read_text())
            return cls(**stored | {"rows": [_row(row) for row in stored["rows"]]})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} does not hold benchmark results: {error!r}") from error


def _row(stored: dict[str, Any]) -> Row:
    parts: dict[str, Any] = {"ours": Entry(**stored["ours"])}
    parts |= {name: [Entry(**entry) for entry in stored[name]] for name in ("variants", "rivals")}
    parts |= {
        name: kind(**stored[name])
        for name, kind in (("target", Target), ("floor", Floor))
        if stored.get(name)
    }
    return Row(**stored | parts)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return names[0] if names else platform.machine()
