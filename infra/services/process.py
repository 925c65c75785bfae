"""Local servers as child processes that listen on loopback, log to a file and end with us."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import httpx

from mood.infra import workspace
from ood_models.errors import ServiceError, UserError

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
STARTUP_SECONDS = 240


def listen(wanted: int = 0, flag: str = "") -> socket.socket:
    """A socket that listens on loopback at the port `wanted`; with 0, at any free port.

    If the port is taken, the error suggests the command-line option `flag`.
    """
    try:
        listener = socket.create_server((LOOPBACK, wanted))
    except (OSError, OverflowError):
        raise UserError(f"Port {wanted} is not free. Pick another with {flag}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def free_port(wanted: int = 0, flag: str = "") -> int:
    """Check that the port `wanted` is free and return it; with 0, return any free port."""
    with listen(wanted, flag) as probe:
        return probe.getsockname()[1]


class Service:
    """A Python module run as a child process, from construction to the end of a `with` block.

    `module` is its name and arguments. When stopped, it has `grace` seconds before it is killed.
    """

    def __init__(
        self,
        name: str,
        module: Sequence[str],
        environment: Mapping[str, str],
        grace: float = 20,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.name, self.log = name, workspace.folder("logs") / f"{name.lower()}.log"
        python = [sys.executable, "-P", "-m"]  # -P: the user's own files must not shadow modules.
        with self.log.open("ab") as log:
            self._guard = subprocess.Popen(
                [
                    *python,
                    "mood.infra.services.guard",
                    str(grace),
                    *python,
                    "mood.infra.services.launcher",
                    *module,
                ],
                env=workspace.child_environment() | dict(environment),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=pass_fds,
                # Ctrl-C reaches us alone, so the run can record its end before the server stops.
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._guard.terminate()
        self._guard.communicate()

    def running(self) -> bool:
        return self._guard.poll() is None

    def check(self) -> None:
        """Raise ServiceError if the process has stopped."""
        if not self.running():
            raise ServiceError(f"{self.name} stopped. See {self.log}")

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Poll until `ready()`. Raises ServiceError if the process stops or takes too long."""
        deadline = time.monotonic() + STARTUP_SECONDS
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise ServiceError(
                    f"{self.name} did not start in {STARTUP_SECONDS} s. See {self.log}"
                )
            time.sleep(0.1)

    def wait_for(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        """Wait until a GET of `url` succeeds."""

        def answers() -> bool:
            try:
                return client.get(url).is_success
            except httpx.TransportError:
                return False

        with httpx.Client(trust_env=False, verify=False, headers=headers) as client:
            self.wait_until(answers)
