"""This module serves an interactive page to the user's own browser, on loopback and to no other site.

A page reads by HTTP, and sends whatever changes anything over its websocket, whose origin is checked.
"""

import logging
import socket
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus

from websockets.datastructures import Headers
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from embodia.errors import InputError
from embodia.platform.pages import HOST
from embodia.platform.redaction import redacted
from embodia.serving import access

HTML = "text/html; charset=utf-8"
SCRIPT = "text/javascript; charset=utf-8"

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src data:; media-src 'self'; connect-src 'self'; "
    "style-src 'unsafe-inline'; script-src 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",  # another site's <video> or <script> sends no Origin
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Connection": "close",
}


@dataclass(frozen=True)
class Reply:
    """A reply is the answer to one HTTP request."""

    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK
    headers: Mapping[str, str] = field(default_factory=dict)


type Answer = Callable[[str, Headers], Reply | None]  # takes a path with its query. None means "not found"


class PageServer:
    """A page server answers in threads of its own, from its creation until `close`.

    `websocket` holds the path at which the page connects, and the function that talks to one connection.
    """

    def __init__(
        self,
        listening: socket.socket,
        answer: Answer,
        websocket: tuple[str, Callable[[ServerConnection], None]],
        largest_message: int,
    ) -> None:
        self.port: int = listening.getsockname()[1]
        self.url = f"http://{HOST}:{self.port}/"
        self._answer = answer
        self._websocket_path, talk = websocket
        quiet = logging.Logger(__name__, logging.CRITICAL)  # browsers open connections that they never use
        self._server = serve(
            talk,
            sock=listening,
            process_request=self._respond,
            compression=None,
            max_size=largest_message,
            open_timeout=3,  # closing waits this long for a connection that was never used
            ping_timeout=None,  # a renderer can hold the interpreter for long
            close_timeout=1,
            logger=quiet,
        )
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        """Stop serving."""
        self._server.shutdown()

    def _respond(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer or refuse a request. None lets the page's websocket connect."""
        hosts = request.headers.get_all("Host")
        if len(hosts) != 1 or not access.names_loopback(hosts[0]):
            return connection.respond(HTTPStatus.FORBIDDEN, "Open this page as localhost or 127.0.0.1.\n")
        refusal = access.refusal(request.headers, key=None)
        if refusal:
            return connection.respond(*refusal)
        # A link on another site may lead to the page itself, and to nothing else.
        if request.path != "/" and {"cross-site", "same-site"} & {*request.headers.get_all("Sec-Fetch-Site")}:
            return connection.respond(HTTPStatus.FORBIDDEN, "Web pages cannot use this server.\n")
        if request.path == self._websocket_path:
            return None
        try:
            reply = self._answer(request.path, request.headers)
        except InputError as error:
            reply = Reply(redacted(str(error)).encode(errors="replace"), status=HTTPStatus.BAD_REQUEST)
        reply = reply or Reply(b"The page is at /.\n", status=HTTPStatus.NOT_FOUND)
        content = {"Content-Type": reply.content_type, "Content-Length": str(len(reply.body))}
        headers = Headers({**_HEADERS, **content, **reply.headers})
        return Response(reply.status.value, reply.status.phrase, headers, reply.body)
