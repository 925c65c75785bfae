"""Messages and progress: on the terminal under `mood`, and always in Prefect's run log."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from rich import progress as bars
from rich.console import Console

from mood.infra import workspace
from ood_models.progress import Advance

SECONDS_BETWEEN_LINES = 15


@dataclass(frozen=True)
class Terminal:
    """The real standard output and error, and the log file that has taken their place."""

    out: Console
    err: Console
    log: Path


_terminal: Terminal | None = None


def redirect_output(command: str) -> Terminal:
    """Send all that libraries print, from Python or C, to a log file, and keep the real streams."""
    global _terminal
    log = workspace.folder("logs") / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    consoles = []
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            real = os.fdopen(os.dup(stream.fileno()), "w", errors="replace")
            consoles.append(console(real))
            os.dup2(file.fileno(), stream.fileno())
    _terminal = Terminal(consoles[0], consoles[1], log)
    return _terminal


def console(file: object) -> Console:
    """A Rich console on `file` that never reads text as markup, since it may be the user's."""
    made = Console(file=file, markup=False, emoji=False, highlight=False)  # type: ignore[arg-type]
    if not made.is_terminal:
        made.width = 160
    elif not made.width:
        made.width = 80
    return made


def printable(text: str) -> str:
    """The text with control characters replaced, so that a file name cannot drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def notify(message: str) -> None:
    """Show the message on the terminal, if there is one, and write it to the log."""
    if _terminal:
        _terminal.err.print(printable(message), soft_wrap=True)
    record(message)


def record(message: str) -> None:
    """Log the message: to the current Prefect flow or task run, or else to the `mood` logger."""
    logger: logging.Logger | logging.LoggerAdapter = logging.getLogger("mood")
    if "prefect.context" in sys.modules:
        from prefect import get_run_logger
        from prefect.context import FlowRunContext, TaskRunContext

        if FlowRunContext.get() or TaskRunContext.get():
            logger = get_run_logger()
    logger.info(message)


class _ProgressBars:
    """One live display for the bars of all threads, shown while there are any."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: bars.Progress | None = None

    @contextmanager
    def add(self, on: Console, description: str, total: int | None) -> Iterator[Advance]:
        """Show a bar during the block, and yield the function that advances it."""
        with self._lock:
            display = self._display = self._display or self._new_display(on)
            display.start()
            bar = display.add_task(printable(description), total=total)
        try:
            yield lambda steps: display.advance(bar, steps)
        finally:
            with self._lock:
                display.remove_task(bar)
                if not display.tasks:
                    display.stop()
                    self._display = None

    @staticmethod
    def _new_display(on: Console) -> bars.Progress:
        return bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(30),
            bars.TaskProgressColumn("{task.completed:,.0f}/{task.total:,.0f}"),
            bars.TimeRemainingColumn(compact=True),
            console=on,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )


_bars = _ProgressBars()


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Advance]:
    """Report a job's progress, yielding a function to call with each number of steps done.

    A terminal shows a bar with the time remaining. Logs and pipes get a line now and then.
    """
    live = _terminal is not None and _terminal.err.is_terminal
    report = record if live else notify
    started = reported = time.monotonic()
    done = 0

    def count(steps: int) -> None:
        nonlocal done, reported
        done += steps
        if total and done and time.monotonic() - reported > SECONDS_BETWEEN_LINES:
            reported = time.monotonic()
            left = timedelta(seconds=round((reported - started) * max(total - done, 0) / done))
            report(f"{description}: {done:,}/{total:,}, {left} remaining")

    report(f"{description}: 0/{total:,}" if total else description)
    if _terminal and live:
        with _bars.add(_terminal.err, description, total) as move_bar:

            def advance(steps: int) -> None:
                move_bar(steps)
                count(steps)

            yield advance
    else:
        yield count
