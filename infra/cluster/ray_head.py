"""A local Ray head that stays on this machine."""

import os
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from mood.infra import workspace
from mood.infra.services.process import LOOPBACK, LOOPBACK_INTERFACE, Service, free_port


def token_settings() -> dict[str, str]:
    """What a client needs in order to be let in."""
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(workspace.secret_file())}


def head_settings() -> dict[str, str]:
    """The environment that keeps a head and its workers on loopback, contacting nobody."""
    # Every head asks the cloud metadata addresses where it runs, even with usage statistics off,
    # unless ~/ray_bootstrap_config.yaml exists. So it gets a home of its own that holds one.
    home = workspace.folder("ray/home")
    with workspace.lock("ray-home"):
        if not (bootstrap := home / "ray_bootstrap_config.yaml").exists():
            bootstrap.write_text("{}\n")
    return token_settings() | {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise 127.0.0.1 becomes the public address.
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        # By default an idle thread spins for so long that training stalls if a core is busy.
        "GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "10000"),
        # Jobs find `mood` even if this environment was never activated.
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", ""),
    }


@contextmanager
def head(port: int, dashboard_port: int | None = None) -> Iterator[Service]:
    """A head at `port`, which with a `dashboard_port` also takes jobs."""
    from ood_models.inference.runtime import machine_cores

    # Ray gives a job one thread unless this is set.
    cores = str(machine_cores())
    settings = {"OMP_NUM_THREADS": cores} | head_settings()
    command = ["ray.scripts.scripts", "start", "--head", "--block", "--disable-usage-stats"]
    command += [f"--node-ip-address={LOOPBACK}", f"--port={port}", f"--num-cpus={cores}"]
    command += [f"--dashboard-host={LOOPBACK}"]
    command += [f"--dashboard-port={dashboard_port}" if dashboard_port else "--include-dashboard=0"]
    command += [f"--dashboard-agent-listen-port={free_port()}"]
    command += ["--min-worker-port=0", "--max-worker-port=0"]
    # Short, since Ray keeps sockets there; and its own, so that no other client finds this head.
    with (
        TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as files,
        # It has nothing to save, and left to itself takes 20 s to stop.
        Service("Ray", [*command, f"--temp-dir={files}"], settings, grace=0) as service,
    ):
        service.wait_until(Path(files, "ray_current_cluster").exists)
        if dashboard_port:
            url = f"http://{LOOPBACK}:{dashboard_port}/api/jobs/"
            service.wait_for(url, {"Authorization": f"Bearer {workspace.secret()}"})
        yield service
