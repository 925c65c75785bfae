"""Decorators that make a function a node of Prefect's graph, with only its true edges.

Prefect draws an edge when an argument is, or holds, the very object that an earlier task returned,
or any direct part of that object. Parts such as the store's path are shared by many results, and
would draw false edges. So each result travels in a box, whose only part is the result itself.
"""

import errno
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

P = ParamSpec("P")
T = TypeVar("T")
RETRY_SECONDS = [1, 5, 20]
LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


@dataclass(frozen=True)
class _Box:
    """A task's or a subflow's result, as Prefect sees it."""

    value: Any


def _node(
    function: Callable[P, T], decorator: Any, run_name: str, label: str = "", **options: Any
) -> Callable[P, T]:
    """The function under Prefect's `decorator`. A parameter `title` names each of its runs."""
    name = function.__name__.strip("_").replace("_", "-")
    options[run_name] = (
        label + "{title}" if "title" in inspect.signature(function).parameters else name
    )
    boxed = decorator(name=name, **options)(
        wraps(function)(lambda *a, **k: _Box(function(*a, **k)))
    )
    return wraps(function)(lambda *a, **k: boxed(*a, **k).value)


def _is_passing(task: Any, run: Any, state: Any) -> bool:
    """Whether an error may go away: one of storage or the network, never a user's mistake."""
    return isinstance(state.data, OSError) and state.data.errno not in LASTING


def step_once(function: Callable[P, T], **options: Any) -> Callable[P, T]:
    """A task that is never tried again. The store is the cache, so Prefect hashes no inputs."""
    return _node(function, task, "task_run_name", cache_policy=NO_CACHE, **options)


def step(function: Callable[P, T]) -> Callable[P, T]:
    """A task that is tried again after a storage or network error."""
    return step_once(
        function, retries=3, retry_delay_seconds=RETRY_SECONDS, retry_condition_fn=_is_passing
    )


def subflow(label: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A flow that other flows call, whose runs are named `label: title`."""
    return lambda body: _node(body, flow, "flow_run_name", f"{label}: ", validate_parameters=False)
