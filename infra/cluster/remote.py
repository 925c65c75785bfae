"""Calling a function where Ray is: on the cluster at RAY_ADDRESS, or on one started for the run.

Each call is a Ray driver of its own (`ray_driver`), so Ray never enters the caller's process.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any

from mood.infra import workspace
from mood.infra.cluster import messages, ray_head
from mood.infra.services.process import LOOPBACK, Service, free_port
from mood.infra.workspace.terminal import progress
from ood_models.errors import ServiceError, UserError

POLL_SECONDS = 0.3


def external() -> str | None:
    """The address of the user's own cluster, if there is one."""
    return os.environ.get("RAY_ADDRESS") or None


class _Embedded:
    """The head that a process's flows share. It starts when a call needs it."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._lock, self._stack = threading.Lock(), ExitStack()
        self._users, self._port = 0, 0

    @contextmanager
    def session(self) -> Iterator[None]:
        """Keep any head that starts running until the last such block ends."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._port = 0
                    self.stopping.clear()
                    self._stack.close()

    def settings(self) -> dict[str, str]:
        """The environment of a driver for the head, which starts if it is not running."""
        with self._lock:
            if not self._port:
                with progress("Starting Ray", None):
                    self._stack.enter_context(ray_head.head(port := free_port()))
                self._port = port
        return ray_head.head_settings() | {"RAY_ADDRESS": f"{LOOPBACK}:{self._port}"}


_embedded = _Embedded()
session = _embedded.session
cancel_all = _embedded.stopping.set


def call(function: str, request: Any, watch: Callable[[Any], None] = lambda status: None) -> Any:
    """Return `module:function(request, report)`. `watch` gets its latest report, or None."""
    with session(), messages.scratch(workspace.storage()) as place, ExitStack() as stack:
        messages.send(place / "request", request)
        command = ["mood.infra.cluster.ray_driver", function, place.store, place.key]
        settings = {} if external() else _embedded.settings()
        driver = stack.enter_context(Service("Ray-driver", command, settings))
        while True:
            running = driver.running()
            watch(messages.received(place / "status"))
            if not running:
                break
            if _embedded.stopping.wait(POLL_SECONDS):
                raise CancelledError
        reply = messages.received(place / "reply")
    if not reply:
        raise ServiceError(f"Ray stopped before the work was done. See {driver.log}")
    if "mistake" in reply:
        raise UserError(reply["mistake"])
    if "failure" in reply:
        raise ServiceError(f"{reply['failure']}\nSee {driver.log}")
    return reply["result"]


def counted(function: str, request: Any, description: str, total: int) -> Any:
    """`call`, with a progress bar for a function that reports how many steps it has done."""
    with progress(description, total) as advance:
        shown = 0

        def watch(done: int | None) -> None:
            nonlocal shown
            advance((done or shown) - shown)
            shown = done or shown

        return call(function, request, watch)
