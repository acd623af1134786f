"""A server with a choice of results, one on show at a time."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshattn.io.npz import open_npz
from meshattn.viewer.figures import Figures, open_landmarks, open_match
from meshattn.viewer.figures_page import FiguresPage
from meshattn.viewer.finding import Given, result_of, results_in
from meshattn.viewer.motion import Motion
from meshattn.viewer.motion_page import MotionPage
from meshattn.viewer.server import STAGE, LocalServer, Page, paragraphs, printable

_PAUSE = 0.01  # seconds between looks at the controls
_RESCAN_SECONDS = 2
_MAX_LISTED_ERRORS = 3


class Viewer:
    """One thread polls the controls, so nothing needs a lock and quick scrubbing queues no work."""

    def __init__(self, path: Path, given: Given, port: int) -> None:
        for named in filter(None, (path, *given)):
            if not named.exists():
                raise FileNotFoundError(f"{named}: no such file or folder")
        self._directory, self._requested = (path, None) if path.is_dir() else (path.parent, result_of(path))
        self._given, self._results = given, self._list_results()
        if not self._results:
            raise FileNotFoundError(f"{self._directory} has no body.npz, match.npz or landmark table to show")
        candidates = [self._requested] if self._requested else list(self._results.values())
        first, content, errors = _open_first(candidates, given)

        self.server = LocalServer(port)
        self.url = self.server.url
        self._shown, self._shown_version = printable(first.name), _get_file_version(first)
        self._last_rescan_time = 0.0
        self._control_values: dict[str, dict[str, Any]] = {}  # by result, then by control
        self.choice = self.server.gui.add_dropdown("Result", list(self._results), initial_value=self._shown)
        self.message = self.server.gui.add_html(paragraphs([], errors[:_MAX_LISTED_ERRORS]))
        self._controls = self.server.gui.add_folder(None)
        self.page: Page | None = self._page_of(content)

    def __enter__(self) -> "Viewer":
        return self

    def __exit__(self, *error: object) -> None:
        self.server.stop()

    def run(self) -> None:
        while True:
            self.refresh(time.monotonic())
            time.sleep(_PAUSE)

    def refresh(self, now: float) -> None:
        is_stale = False
        if now - self._last_rescan_time >= _RESCAN_SECONDS:
            self._last_rescan_time = now
            with suppress(OSError):  # the result or its directory is being replaced
                self._rescan_directory()
                is_stale = _get_file_version(self._results[self._shown]) != self._shown_version
        if is_stale or self.choice.value != self._shown:
            self._switch(self.choice.value)
        if self.page:
            self.page.refresh(now)

    def _list_results(self) -> dict[str, Path]:
        results = filter(None, [*results_in(self._directory), self._requested])
        return {printable(result.name): result for result in results}

    def _rescan_directory(self) -> None:
        """Add new results to the dropdown. Deleted ones stay listed, and show an error when selected."""
        results = self._list_results()
        if results.keys() - self._results.keys():
            self._results = results | self._results
            self.choice.options = list(self._results)

    def _switch(self, name: str) -> None:
        if self.page:
            self._control_values[self._shown] = {
                key: control.value for key, control in self.page.controls.items()
            }
        self._shown, self.page = name, None
        self._controls.remove()
        self._controls = self.server.gui.add_folder(None)
        self.server.scene.remove_by_name(STAGE)
        self.message.content = paragraphs([f"Opening {name} ..."])
        try:
            self._shown_version = _get_file_version(self._results[name])
            content = _open(self._results[name], self._given)
        except (OSError, ValueError) as error:
            self.message.content = paragraphs([], [str(error)])
        else:
            self.page, self.message.content = self._page_of(content), ""
            for key, value in self._control_values.get(name, {}).items():
                control = self.page.controls.get(key)
                if control and value in getattr(control, "options", [value]):
                    control.value = value

    def _page_of(self, content: Motion | Figures) -> Page:
        with self._controls:
            if isinstance(content, Motion):
                return MotionPage(self.server, content)
            return FiguresPage(self.server, content)


def _get_file_version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size


def _open_first(results: list[Path], given: Given) -> tuple[Path, Motion | Figures, list[str]]:
    """Return the first result that opens, its content, and the errors of the results before it."""
    errors: list[Exception] = []
    for result in results:
        try:
            return result, _open(result, given), list(map(str, errors))
        except (OSError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def _open(result: Path, given: Given) -> Motion | Figures:
    if result.suffix.lower() != ".npz":
        return open_landmarks(result, given)
    try:
        with open_npz(result) as arrays:
            is_match = "source_to_target" in arrays
    except ValueError as error:
        raise ValueError(f"{result} is damaged, or not a NumPy archive: {error}") from error
    return open_match(result, given) if is_match else Motion(result, given.recording)
