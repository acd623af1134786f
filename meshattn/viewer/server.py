"""viser's server, restricted to loopback clients that know its token, and the parts that every page has."""

import contextlib
import html
import io
import secrets
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from importlib.resources import files
from typing import Any, Protocol
from unittest.mock import patch
from urllib.parse import urlsplit

import numpy as np
import viser
from websockets.asyncio.server import ServerConnection, serve
from websockets.http11 import Request, Response

HOST = "127.0.0.1"
STAGE = "/stage"  # the scene node that holds all of a page
_FIELD_OF_VIEW = 0.5  # radians; narrow, so that bodies are not distorted
_PARAGRAPH_STYLE = "margin: 0 0.75em 0.5em; font-size: 0.8em; overflow-wrap: anywhere"


class Page(Protocol):
    @property
    def controls(self) -> Mapping[str, Any]:
        """The inputs whose values are restored when the result is opened again, by name."""

    def refresh(self, now: float) -> None:
        """Bring the scene in line with the controls. `now` is in seconds."""


class LocalServer(viser.ViserServer):
    """Serves the page and its WebSocket only at `url`, whose path is a random token.

    The token is in the path because viser's client derives the WebSocket's URL from the page's and drops the
    query. A cookie would also be sent to other ports of this host.
    """

    def __init__(self, port: int) -> None:
        self._token = secrets.token_urlsafe(24)
        head = (files("meshattn.viewer") / "head.html").read_text("utf-8")
        page = (files("viser") / "client/build/index.html").read_text("utf-8")
        self._page_html = page.replace("<title>Viser</title>", head, 1)

        def serve_with_token(*arguments: Any, **options: Any) -> serve:
            options["process_request"] = self._process_request
            return serve(*arguments, **options)

        # viser has no request hook, and prints a banner even when not verbose.
        with (
            patch("websockets.asyncio.server.serve", serve_with_token),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            super().__init__(HOST, port, label="meshattn", verbose=False)
        self.url = f"http://{HOST}:{self.get_port()}/{self._token}"
        self.gui.configure_theme(show_logo=False, show_share_button=False)
        self.gui.main_panel.dock_right()
        self.scene.set_up_direction("+y")
        self.scene.configure_default_lights(cast_shadow=False)
        self.look_at(np.zeros(3), 1, 1)
        self.on_client_connect(lambda client: self._aim(client.camera, client.camera.aspect))

    def request_share_url(self, verbose: bool = True) -> None:
        """Without this, any client could have viser open a public tunnel, button or no button."""

    def _process_request(self, connection: ServerConnection, request: Request) -> Response | None:
        """Return the HTTP response, or None to continue with the WebSocket handshake."""
        token = request.path.partition("?")[0].strip("/")
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return connection.respond(
                HTTPStatus.FORBIDDEN, "Open the full URL that `meshattn view` printed.\n"
            )
        hosts = request.headers.get_all("Host")
        if any(urlsplit(origin).netloc not in hosts for origin in request.headers.get_all("Origin")):
            return connection.respond(HTTPStatus.FORBIDDEN, "Cross-origin requests are not allowed.\n")
        if "Upgrade" in request.headers:
            return None
        response = connection.respond(HTTPStatus.OK, self._page_html)
        del response.headers["Content-Type"]
        response.headers.update(
            {"Content-Type": "text/html; charset=utf-8", "Referrer-Policy": "no-referrer"}
        )
        return response

    def look_at(self, centre: np.ndarray, width: float, height: float) -> None:
        """Put every camera, later ones too, on the +z side, from where this rectangle just fits."""
        self._subject = centre, width, height
        self._aim(self.initial_camera, 1)
        for client in self.get_clients().values():
            self._aim(client.camera, client.camera.aspect)

    def _aim(self, camera: viser.CameraHandle | viser.InitialCameraConfig, aspect: float) -> None:
        centre, width, height = self._subject
        distance = max(height, width / aspect) / 2 / np.tan(_FIELD_OF_VIEW / 2)
        camera.position, camera.look_at, camera.fov = (
            centre + np.array([0, 0, distance]),
            centre,
            _FIELD_OF_VIEW,
        )


def printable(text: str) -> str:
    """A file name may hold bytes that are no characters, and these cannot be sent."""
    return text.encode(errors="replace").decode()


def paragraphs(lines: Sequence[str], warnings: Sequence[str] = ()) -> str:
    """HTML that shows the text as it is. Nothing from a file may reach viser's HTML or Markdown otherwise."""
    return "".join(
        f'<p style="{_PARAGRAPH_STYLE}; {emphasis}">{html.escape(printable(text))}</p>'
        for texts, emphasis in ((lines, ""), (warnings, "background: #ffd84d; padding: 0.3em"))
        for text in texts
    )


def format_legend(colors: Mapping[str, str]) -> str:
    """Return HTML with a swatch for each label. `colors` maps labels to CSS backgrounds."""
    swatch_style = "display: inline-block; width: 1.4em; height: 0.8em; border-radius: 0.4em"
    entries = (
        f'<span style="{swatch_style}; background: {color}"></span>&nbsp;{html.escape(label)}'
        for label, color in colors.items()
    )
    return f'<p style="{_PARAGRAPH_STYLE}">{" &nbsp;".join(entries)}</p>'
