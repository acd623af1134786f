"""How far long work has come, on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from meshattn.cli.ranks import own_rank

_LOG_INTERVAL = 15  # seconds between lines, when standard error is not a terminal


class Report(Protocol):
    def __call__(self, share: float, note: str = "", /) -> None: ...


@contextmanager
def progress_bar(label: str) -> Iterator[Report]:
    """Yields a function to call with the share done. Of several ranks, the first shows its own."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console, is_shown = Console(stderr=True), own_rank()[0] == 0
    columns = TextColumn(label, markup=False), BarColumn(20), TextColumn("{task.description}", markup=False)
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not (is_shown and console.is_interactive),
    )
    task, logged = bar.add_task("", total=None), time.monotonic()
    # The speed counts from the first report, which leaves out loading and the work of earlier runs.
    first: tuple[float, float] | None = None

    def report(share: float, note: str = "") -> None:
        nonlocal first, logged
        now, parts = time.monotonic(), [f"{share:.0%}"]
        if first is None or share < first[1]:
            first = now, share
        if share > first[1]:
            left = (now - first[0]) * (1 - share) / (share - first[1])
            parts.append(f"{timedelta(seconds=round(left))} left")
        status = ", ".join(filter(None, [*parts, note]))
        bar.update(task, total=1, completed=share, description=status)
        if is_shown and bar.disable and now - logged >= _LOG_INTERVAL:
            logged = now
            print(f"{label}: {status}", file=sys.stderr, flush=True)

    with bar:
        yield report
