"""`meshattn view`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def view(
    result: Annotated[
        Path, Argument(help="The --out folder of recover, match or landmarks, or a file in it.")
    ],
    recording: Annotated[Path | None, Option(help="The recording, if it has moved.")] = None,
    source: Annotated[Path | None, Option(help="A match's source or its folder, if it has moved.")] = None,
    target: Annotated[Path | None, Option(help="A match's target or its folder, if it has moved.")] = None,
    scan: Annotated[Path | None, Option(help="The landmarks' scan or its folder, if it has moved.")] = None,
    landmarks: Annotated[Path | None, Option(help="Landmarks on a match's target, to carry across.")] = None,
    port: Annotated[int, Option(min=0, max=65000, help="If it is taken, the next free one is used.")] = 8080,
) -> None:
    """Look at results in the browser. Only this computer can connect, and only with the printed URL.

    Example: meshattn view demo
    """
    from meshattn.viewer.finding import Given
    from meshattn.viewer.viewer import Viewer

    with Viewer(result, Given(recording, source, target, scan, landmarks), port) as viewer:
        print(f"Open {viewer.url} in a browser. Ctrl+C stops the viewer.", flush=True)
        with suppress(KeyboardInterrupt):
            viewer.run()
