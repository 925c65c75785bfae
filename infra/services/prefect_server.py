"""The Prefect API that a flow reports to: the user's, `mood up`'s, or one started for the run."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import httpx
from filelock import Timeout

from mood.infra import workspace
from mood.infra.services import proxies
from mood.infra.services.gate import GatedServer
from mood.infra.services.process import LOOPBACK, listen
from mood.infra.workspace.terminal import progress
from ood_models.errors import UserError

API_URL, AUTH = "PREFECT_API_URL", "PREFECT_API_AUTH_STRING"
HINT_FOR_USER_URL = f"Start it, or unset {API_URL} to use an embedded one."
HINT_FOR_UP = (
    "`mood up` is using this workspace, perhaps on another machine or in a container. Run the "
    "command there, or give this one a MOOD_HOME of its own."
)
_embedded_urls: set[str] = set()  # the APIs that this process has started for its runs


@contextmanager
def server(
    listener: socket.socket, ui: bool, meanwhile: Callable[[], object] = tuple
) -> Iterator[GatedServer]:
    """Run a Prefect server on the workspace's database during the block.

    Without `ui` it runs only what a flow needs. `meanwhile` is called while it starts.
    """
    origin = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
    settings = {
        "PREFECT_HOME": str(workspace.folder("prefect")),
        API_URL: f"{origin}/api",
        AUTH: workspace.secret(),
        "PREFECT__SERVER_FINAL": "1",
        "PREFECT__SERVER_EPHEMERAL": "" if ui else "1",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_UI_ENABLED": str(ui),
        # Relative, so that the cookie goes with it through a forwarded port too.
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(workspace.folder("prefect/ui")),
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,  # The default is any web page.
    }
    app = "prefect.server.api.server:create_app"
    with ExitStack() as stack:
        # Two servers must not create or migrate one database at the same time.
        with workspace.lock("prefect-start"), progress("Starting Prefect", None):
            service = stack.enter_context(GatedServer("Prefect", app, listener, settings))
            meanwhile()
            service.wait_for_path("/api/health")
        yield service


class Announcement(NamedTuple):
    """The URL of the API that `mood up` uses, and the host serving it (None for the user's own)."""

    url: str
    host: str | None

    def is_ours(self, url: str) -> bool:
        """Whether `url`, from this machine, reaches a server that may be sent the secret."""
        same = url.rstrip("/").replace("//localhost:", f"//{LOOPBACK}:") == self.url
        return same and self.host == socket.gethostname()


@contextmanager
def publish_api(url: str, ours: bool) -> Iterator[None]:
    """Publish `url` during the block, so that the workspace's other commands start no server."""
    found = Announcement(url, socket.gethostname() if ours else None)
    (workspace.folder("prefect") / "up.json").write_text(json.dumps(found))
    with workspace.lock("up"):
        yield


def announcement() -> Announcement | None:
    """What a running `mood up` has published in this workspace, or None if none is running."""
    try:
        with workspace.lock("up").acquire(timeout=0.2):
            return None
    except Timeout:
        return Announcement(*json.loads((workspace.folder("prefect") / "up.json").read_text()))


@contextmanager
def prefect_api(meanwhile: Callable[[], object] = tuple) -> Iterator[None]:
    """Connect the flows called in this block to one Prefect API. Nested blocks start nothing.

    The API is PREFECT_API_URL's, else `mood up`'s, else that of a server started for the block.
    `meanwhile` is called during the wait for such a server.
    """
    context = sys.modules.get("prefect.context")  # Importing it is left for that wait too.
    if context and (context.FlowRunContext.get() or context.TaskRunContext.get()):
        yield
        return
    proxies.bypass_for_loopback()
    named = os.environ.get(API_URL)
    with ExitStack() as stack:
        up = None if named in _embedded_urls else announcement()
        if url := named or (up and up.url):
            ours = url in _embedded_urls or bool(up and up.is_ours(url))
            stack.enter_context(_use_api(url, ours))
            _check_health(url, HINT_FOR_USER_URL if named else HINT_FOR_UP)
        else:
            url = f"{stack.enter_context(server(listen(), False, meanwhile)).origin}/api"
            _embedded_urls.add(url)
            stack.callback(_embedded_urls.remove, url)
            stack.enter_context(_use_api(url, ours=True))
            stack.callback(_flush, url, _utc_now())
        yield


@contextmanager
def _use_api(url: str, ours: bool) -> Iterator[None]:
    """Point Prefect's clients, here and in child processes, at `url`. Only ours gets the secret."""
    from prefect import settings

    secret, given = workspace.secret(), settings.PREFECT_API_AUTH_STRING.value()
    # A shell may still hold the line that `mood up` printed, but now name another server.
    auth = secret if ours else None if given == secret else given
    before = {name: os.environ.get(name) for name in (API_URL, AUTH)}
    _set_environment({API_URL: url, AUTH: auth})
    try:
        with settings.temporary_settings(
            {settings.PREFECT_API_URL: url, settings.PREFECT_API_AUTH_STRING: auth}
        ):
            yield
    finally:
        _set_environment(before)


def _set_environment(values: dict[str, str | None]) -> None:
    """Set these environment variables, and unset those whose value is None."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _check_health(url: str, fix: str) -> None:
    """Raise a UserError that ends with `fix` unless the Prefect API passes its health check."""
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise UserError(
                f"No Prefect server answers at {workspace.without_credentials(url)} "
                f"({type(error).__name__}). " + fix
            )


def _utc_now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _flush(url: str, since: str) -> None:
    """Wait for task states and logs, which are sent in the background, to reach the server."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=10)
    APILogWorker.drain_all(timeout=10)
    unfinished = {
        "state": {"type": {"any_": ["PENDING", "RUNNING"]}},
        "expected_start_time": {"after_": since},
    }
    headers = {"Authorization": f"Bearer {workspace.secret()}"}
    with httpx.Client(trust_env=False, verify=False, headers=headers) as client:
        for _ in range(30):
            if not client.post(f"{url}/task_runs/count", json={"task_runs": unfinished}).json():
                return
            time.sleep(0.1)
