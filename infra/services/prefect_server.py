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
IF_NAMED = f"Start it, or unset {API_URL} to use an embedded one."
IF_ANNOUNCED = (
    "`mood up` is using this workspace, perhaps on another machine or in a container. Run the "
    "command there, or give this one a MOOD_HOME of its own."
)
_embedded: set[str] = set()  # the APIs that this process has started for its runs


def local_settings() -> dict[str, str]:
    """Keeps Prefect's database in the workspace, and the user's own profiles out of our runs."""
    return {"PREFECT_HOME": str(workspace.folder("prefect"))}


@contextmanager
def server(
    listener: socket.socket, ui: bool, meanwhile: Callable[[], object] = tuple
) -> Iterator[GatedServer]:
    """A server on the workspace's database. Without `ui` it runs only what a flow needs."""
    origin = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
    settings = local_settings() | {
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
    """The API that `mood up` uses, and the host on which it serves it; None if it is the user's."""

    url: str
    host: str | None

    def is_ours(self, url: str) -> bool:
        """Whether `url`, from this machine, reaches a server that may be sent the secret."""
        same = url.rstrip("/").replace("//localhost:", f"//{LOOPBACK}:") == self.url
        return same and self.host == socket.gethostname()


@contextmanager
def announced(url: str, ours: bool) -> Iterator[None]:
    """Let other commands in this workspace use the server at `url` instead of starting theirs."""
    found = Announcement(url, socket.gethostname() if ours else None)
    (workspace.folder("prefect") / "up.json").write_text(json.dumps(found))
    with workspace.lock("up"):
        yield


def announcement() -> Announcement | None:
    try:
        with workspace.lock("up").acquire(timeout=0.2):
            return None
    except Timeout:
        return Announcement(*json.loads((workspace.folder("prefect") / "up.json").read_text()))


@contextmanager
def prefect_api(meanwhile: Callable[[], object] = tuple) -> Iterator[None]:
    """Flows called inside this block share one Prefect API. Nested blocks start nothing.

    If a server has to start, `meanwhile` is called during the wait for it.
    """
    context = sys.modules.get("prefect.context")  # Importing it is left for that wait too.
    if context and (context.FlowRunContext.get() or context.TaskRunContext.get()):
        yield
        return
    proxies.bypass_for_loopback()
    named = os.environ.get(API_URL)
    with ExitStack() as stack:
        up = None if named in _embedded else announcement()
        if url := named or (up and up.url):
            ours = url in _embedded or bool(up and up.is_ours(url))
            stack.enter_context(_client_of(url, ours))
            _require_answer(url, IF_NAMED if named else IF_ANNOUNCED)
        else:
            url = f"{stack.enter_context(server(listen(), False, meanwhile)).origin}/api"
            _embedded.add(url)
            stack.callback(_embedded.remove, url)
            stack.enter_context(_client_of(url, ours=True))
            stack.callback(_flush, url, _now())
        yield


@contextmanager
def _client_of(url: str, ours: bool) -> Iterator[None]:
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
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _require_answer(url: str, fix: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise UserError(
                f"No Prefect server answers at {workspace.without_credentials(url)} "
                f"({type(error).__name__}). " + fix
            )


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _flush(url: str, since: str) -> None:
    """Task states and logs travel in the background; let them land before the server stops."""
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
