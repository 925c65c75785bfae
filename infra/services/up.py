"""`mood up`: the long-running local services, started and stopped together."""

import json
import os
import shlex
import shutil
import sysconfig
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count

from mood.infra import workspace
from mood.infra.cluster import ray_head
from mood.infra.services import prefect_server, proxies
from mood.infra.services.process import LOOPBACK, Service, free_port, listen
from mood.infra.tracking import links, liveness, mlflow_runs
from mood.infra.workspace.terminal import progress
from ood_models.errors import UserError

Deployments = Mapping[str, tuple[str, dict[str, str]]]
"""For each deployment's name, its `module:flow` and its own parameters."""


@dataclass(frozen=True)
class RunningServices:
    """What `up` started, with the addresses and example commands to show, by their labels."""

    services: list[Service]
    addresses: dict[str, str]
    commands: dict[str, str]

    def watch(self) -> None:
        """Block until interrupted or a service stops, closing killed runs now and then."""
        for second in count():
            for service in self.services:
                service.check()
            if second % liveness.HEARTBEAT_SECONDS == 0:
                liveness.close_dead_runs()
            time.sleep(1)


@contextmanager
def up(
    deployments: Deployments, prefect_port: int, mlflow_port: int, ray_port: int | None
) -> Iterator[RunningServices]:
    """Run Prefect, MLflow and the deployments during the block, and Ray if it has a port.

    A Prefect or MLflow server that the environment already names is used instead of a new one.
    """
    if running := prefect_server.announcement():
        raise UserError(
            f"`mood up` is already running for {workspace.home()}, "
            f"at {workspace.without_credentials(running.url)}."
        )
    named, mlflow = os.environ.get(prefect_server.API_URL), mlflow_runs.tracking_uri()
    own_mlflow = not mlflow.startswith(("http", "databricks"))
    with ExitStack() as stack:
        if not named:
            prefect_socket = stack.enter_context(listen(prefect_port, "--prefect-port"))
        if own_mlflow:
            mlflow_socket = stack.enter_context(listen(mlflow_port, "--mlflow-port"))
        if ray_port:
            free_port(ray_port, "--ray-port")

        services: list[Service] = []
        if named:
            api, prefect_ui = named, workspace.without_credentials(named).removesuffix("/api")
        else:
            server = stack.enter_context(prefect_server.server(prefect_socket, ui=True))
            services.append(server)
            api, prefect_ui = f"{server.origin}/api", server.link
            links.remember("prefect", server.origin)
        stack.enter_context(prefect_server.publish_api(api, ours=not named))
        stack.enter_context(prefect_server.prefect_api())
        addresses = {"Prefect UI": prefect_ui, "MLflow UI": workspace.without_credentials(mlflow)}
        if own_mlflow:
            services.append(ui := stack.enter_context(mlflow_runs.ui_server(mlflow_socket)))
            addresses["MLflow UI"] = ui.link
            with progress("Starting MLflow", None):
                ui.wait_for_path("/health")
            links.remember("mlflow", ui.origin)

        run = (
            "deployment run mood/one-class-sweep --param dataset=digits --param preset=fast --watch"
        )
        commands = {
            "Paste into another terminal": _export_line(api, ours=not named),
            "Then run the deployment": _shell_command({}, "prefect", run),
        }
        if ray_port:
            with progress("Starting Ray", None):
                services.append(stack.enter_context(ray_head.head(free_port(), ray_port)))
            address = addresses["Ray dashboard"] = f"http://{LOOPBACK}:{ray_port}"
            job = f"job submit --address {address} -- mood sweep digits --preset fast"
            commands["Submit a Ray job"] = _shell_command(ray_head.token_settings(), "ray", job)
        with progress("Serving the deployments", None):
            runner = Service(
                "Deployments", ["mood.infra.services.deployments", json.dumps(deployments)], {}
            )
            services.append(stack.enter_context(runner))
            _wait_until_served(runner, list(deployments))
        yield RunningServices(services, addresses, commands)


def _wait_until_served(runner: Service, names: list[str]) -> None:
    """Wait until the runner has polled Prefect for each of the named deployments."""
    from prefect import get_client

    since = time.time()
    with get_client(sync_client=True) as client:
        while True:
            runner.check()
            polled = {d.name: d.last_polled for d in client.read_deployments()}
            if all((when := polled.get(name)) and when.timestamp() > since for name in names):
                return
            time.sleep(0.3)


def _export_line(api: str, ours: bool) -> str:
    """The `export` line that points a shell at the Prefect API.

    It reads the secret from its file, so the secret itself is never printed.
    """
    settings = {
        prefect_server.API_URL: workspace.without_credentials(api)
    } | proxies.bypass_for_loopback()
    words = [
        f"{name}={shlex.quote(workspace.without_credentials(value))}"
        for name, value in settings.items()
    ]
    if ours:
        words.append(f'{prefect_server.AUTH}="$(cat {shlex.quote(str(workspace.secret_file()))})"')
    return " ".join(["export", *words])


def _shell_command(environment: Mapping[str, str], program: str, arguments: str) -> str:
    """A command that works in any shell on this machine, with no environment activated."""
    path = shutil.which(program, path=sysconfig.get_path("scripts")) or program
    settings = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    return " ".join([*settings, shlex.quote(path), arguments])
