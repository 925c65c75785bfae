"""Token authentication for a local web app, since any account can connect to a loopback port.

`python -m mood.infra.services.gate MODULE:FACTORY FD` serves the app on the listening socket `FD`.
"""

import os
import pkgutil
import secrets
import socket
import sys
from base64 import b64encode
from collections.abc import Mapping

import uvicorn
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from mood.infra import workspace
from mood.infra.services.process import LOOPBACK, Service

LINK_TOKEN = "MOOD_LINK_TOKEN"
REFUSAL = "Open the link that `mood up` printed, or paste its `export` line first.\n"


class Gate:
    """ASGI middleware that admits only the workspace's secret, or a browser that has signed in.

    A browser signs in by opening the server's link. The link has a token of its own, valid only
    while the server runs, since browsers keep addresses in their history.
    """

    def __init__(self, app: ASGIApp, secret: str, link_token: str, port: int) -> None:
        self.app, self.link_token = app, link_token
        # As Prefect's client sends it, and as MLflow's does.
        self.headers = f"Basic {b64encode(secret.encode()).decode()}", f"Bearer {secret}"
        self.cookie = f"mood-{port}"  # Browsers share one host's cookies between its ports.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app if scope["type"] == "lifespan" else self._route(HTTPConnection(scope))
        await app(scope, receive, send)

    def _route(self, request: HTTPConnection) -> ASGIApp:
        """The app that answers this request: the sign-in redirect, the real app or a refusal."""
        http = request.scope["type"] == "http"
        if http and _equal(request.query_params.get("token", ""), self.link_token):
            return self._sign_in()
        if any(_equal(request.headers.get("authorization", ""), each) for each in self.headers):
            return self.app
        if _equal(request.cookies.get(self.cookie, ""), self.link_token) and _same_origin(request):
            return self.app
        return PlainTextResponse(REFUSAL, 401) if http else WebSocketClose()

    def _sign_in(self) -> Response:
        """A redirect to the front page that sets the link's token as a cookie."""
        response = RedirectResponse("/", 303)
        response.set_cookie(self.cookie, self.link_token, httponly=True, samesite="lax")
        return response


def _equal(given: str, wanted: str) -> bool:
    """Compare two tokens in constant time."""
    return secrets.compare_digest(given.encode(), wanted.encode())


def _same_origin(request: HTTPConnection) -> bool:
    """Whether no other origin made the request. Browsers add our cookie for other ports' pages.

    Following a link is allowed, as from one UI to the other: it changes nothing, and the page that
    held the link cannot read the answer.
    """
    opens_page = request.headers.get("sec-fetch-dest") == "document"
    if opens_page and request.scope.get("method") == "GET":
        return True
    own = f"http://{request.headers.get('host')}"
    other_port = request.headers.get("sec-fetch-site") == "same-site"
    return request.headers.get("origin", own) == own and not other_port


class GatedServer(Service):
    """A child process that serves `module:factory` behind a `Gate`.

    It is handed a socket that already listens, so that no other program can take the port while
    it starts and be sent the secret.
    """

    def __init__(
        self, name: str, factory: str, listener: socket.socket, environment: Mapping[str, str]
    ) -> None:
        token, fd = secrets.token_urlsafe(24), listener.fileno()
        self.origin = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        self.link = f"{self.origin}/?token={token}"
        settings = {**environment, LINK_TOKEN: token}
        with listener:
            super().__init__(
                name, ["mood.infra.services.gate", factory, str(fd)], settings, pass_fds=[fd]
            )

    def wait_for_path(self, path: str) -> None:
        """Wait until an authenticated GET of `path` succeeds."""
        self.wait_for(self.origin + path, {"Authorization": f"Bearer {workspace.secret()}"})


def main(factory: str, fd: str) -> None:
    """Serve the app that `factory` returns, behind a `Gate`, on the inherited socket `fd`."""
    listener, token = socket.socket(fileno=int(fd)), os.environ.pop(LINK_TOKEN)
    gate = Gate(
        pkgutil.resolve_name(factory)(), workspace.secret(), token, listener.getsockname()[1]
    )
    # No access log: it would hold the link's token.
    config = uvicorn.Config(
        gate, log_level="warning", access_log=False, timeout_graceful_shutdown=3
    )
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
