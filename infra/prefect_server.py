"""The Prefect API that a flow reports to: the user's, `mood up`'s, or one started for the run."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import httpx
from filelock import Timeout

from mood.infra import workspace
from mood.infra.process import LOOPBACK, Service, free_port
from mood.infra.terminal import progress
from ood_models.errors import UserError

API_URL = "PREFECT_API_URL"
IF_NAMED = f"Start it, or unset {API_URL} to use an embedded one."
IF_ANNOUNCED = (
    "`mood up` is using this workspace, perhaps on another machine or in a container. Run the "
    "command there, or give this one a MOOD_HOME of its own."
)


def local_settings() -> dict[str, str]:
    """Keeps Prefect's database in the workspace, and the user's own profiles out of our runs."""
    return {"PREFECT_HOME": str(workspace.folder("prefect"))}


@contextmanager
def server(port: int, ui: bool, meanwhile: Callable[[], object] = tuple) -> Iterator[Service]:
    """A server on the workspace's database. Without `ui` it runs only what a flow needs."""
    origin = f"http://{LOOPBACK}:{port}"
    settings = local_settings() | {
        API_URL: f"{origin}/api",
        "PREFECT__SERVER_FINAL": "1",
        "PREFECT__SERVER_EPHEMERAL": "" if ui else "1",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_UI_ENABLED": str(ui),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(workspace.folder("prefect/ui")),
        # Prefect's default lets any web page that the user visits call this API and run code.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{origin},http://localhost:{port}",
    }
    command = ["uvicorn", "--factory", "prefect.server.api.server:create_app"]
    command += ["--host", LOOPBACK, "--port", str(port), "--log-level", "warning"]
    command += ["--timeout-graceful-shutdown", "3"]
    with ExitStack() as stack:
        # Two servers must not create or migrate one database at the same time.
        with workspace.lock("prefect-start"), progress("Starting Prefect", None):
            service = stack.enter_context(Service("Prefect", command, settings))
            meanwhile()
            service.wait_for(f"{origin}/api/health")
        yield service


@contextmanager
def announced(url: str) -> Iterator[None]:
    """Let other commands in this workspace use the server at `url` instead of starting theirs."""
    with workspace.lock("up"):
        (workspace.folder("prefect") / "url").write_text(url)
        yield


def announced_url() -> str | None:
    try:
        with workspace.lock("up").acquire(timeout=0.2):
            return None
    except Timeout:
        return (workspace.folder("prefect") / "url").read_text()


@contextmanager
def prefect_api(meanwhile: Callable[[], object] = tuple) -> Iterator[None]:
    """Flows called inside this block share one Prefect API. Nested blocks start nothing.

    If a server has to start, `meanwhile` is called during the wait for it.
    """
    context = sys.modules.get("prefect.context")  # Importing it is left for that wait too.
    if context and (context.FlowRunContext.get() or context.TaskRunContext.get()):
        yield
        return
    with ExitStack() as stack:
        named = os.environ.get(API_URL)
        url = named or announced_url()
        embedded = url is None
        if url is None:
            port = free_port()
            stack.enter_context(server(port, False, meanwhile))
            url = f"http://{LOOPBACK}:{port}/api"
        if not named:
            os.environ[API_URL] = url
            stack.callback(os.environ.pop, API_URL)
            _bypass_proxy()
        from prefect.settings import PREFECT_API_URL, temporary_settings

        stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        if embedded:
            stack.callback(_flush, url, _now())
        else:
            _require_answer(url, IF_NAMED if named else IF_ANNOUNCED)
        yield


def _bypass_proxy() -> None:
    for name in ("no_proxy", "NO_PROXY"):
        hosts = os.environ.get(name) or os.environ.get(name.swapcase(), "")
        if LOOPBACK not in hosts:
            os.environ[name] = f"{hosts},{LOOPBACK}".lstrip(",")


def _require_answer(url: str, fix: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise UserError(
                f"No Prefect server answers at {workspace.public(url)} ({type(error).__name__}). "
                + fix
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
    with httpx.Client(trust_env=False, verify=False) as client:
        for _ in range(30):
            if not client.post(f"{url}/task_runs/count", json={"task_runs": unfinished}).json():
                return
            time.sleep(0.1)
