"""A command's surroundings: its log file, what it prints, and its exit code."""

import json
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table as RichTable

from mood.infra import workspace
from mood.infra.services import proxies
from mood.infra.services.launcher import reduce_garbage_collection
from mood.infra.workspace import terminal
from mood.infra.workspace.terminal import Terminal, printable
from ood_models.errors import PartialFailure, RateExceeded, ServiceError, UserError
from ood_models.reports.tables import Table
from ood_models.storage.destination import DISK_FULL, fullest_disk

PLACES = {
    "output": "Output",
    "maps": "Maps",
    "report": "Report",
    "scores": "Scores",
    "registered": "Version",
    "serve": "Serve",
}


@contextmanager
def session(command: str) -> Iterator[Terminal]:
    """Send library output to a file, and end each kind of failure with one message and code."""
    errors = terminal.console(sys.stderr)
    # A shell starts a background job with Ctrl-C ignored; it should still stop us cleanly.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    reduce_garbage_collection()
    log = None
    try:
        proxies.bypass_for_loopback()
        # So that the user's own Prefect profiles stay out of our runs.
        os.environ.update(PREFECT_HOME=str(workspace.folder("prefect")))
        workspace.storage()
        screen = terminal.redirect_output(command)
        errors, log = screen.err, screen.log
        yield screen
        return
    except KeyboardInterrupt:
        message, code = "Interrupted. Run the same command to continue.", 130
    except UserError as error:
        message, code = f"Error: {error}", 2
    except RateExceeded as error:
        message, code = str(error), 3
    except (PartialFailure, ServiceError) as error:
        message, code = f"Error: {error}", 1
    except Exception as error:
        with suppress(OSError):
            traceback.print_exc()
        message, code = f"Error: {type(error).__name__}: {error}\nThe traceback is in {log}", 1
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            message = f"Error: {_full_disk(error)}"
    errors.print(printable(message), style="red", soft_wrap=True)
    sys.exit(code)


def show(screen: Terminal, summary: dict[str, Any], as_json: bool, tables: Iterable[Table]) -> None:
    """Print the notes, then JSON or else the tables, the headline and where the files are."""
    for note in summary["notes"]:
        screen.err.print(printable(note), style="yellow", soft_wrap=True)
    if as_json:
        print(json.dumps(summary), file=screen.out.file, flush=True)
        return
    for table in tables:
        screen.out.print(draw(table))
    screen.out.print(printable(summary["headline"]), style="bold", soft_wrap=True)
    places = {name: summary[key] for key, name in PLACES.items() if key in summary}
    if "mlflow_run_id" in summary:
        places["MLflow"] = f"run {summary['mlflow_run_id']}; `mood up` serves the UI"
        places["Log"] = screen.log
    for name, place in places.items():
        screen.out.print(printable(f"{name:<7} {place}"), soft_wrap=True)


def draw(table: Table) -> RichTable:
    """The table for a terminal."""
    title = printable(table.title)
    drawn = RichTable(
        title=title, title_justify="left", min_width=len(title), box=box.SIMPLE, pad_edge=False
    )
    for column, heading in enumerate(map(printable, table.header)):
        drawn.add_column(
            heading, justify="left" if column < table.labels else "right", overflow="fold"
        )
    for remaining, row in zip(range(len(table.rows), 0, -1), table.rows, strict=True):
        drawn.add_row(*map(printable, row), style="bold" if remaining <= table.totals else None)
    return drawn


@contextmanager
def any_workspace() -> Iterator[None]:
    """For a command that keeps nothing: a temporary workspace, if the user's cannot be written."""
    if workspace.writable():
        yield
        return
    os.environ["MOOD_HOME"] = scratch = tempfile.mkdtemp(prefix="mood-")
    crashed = False
    try:
        yield
    except SystemExit as end:
        crashed = end.code == 1  # The message then points to the log.
        raise
    finally:
        if not crashed:
            shutil.rmtree(scratch, ignore_errors=True)


def _full_disk(error: OSError) -> str:
    """A message that names the disk, with advice that fits what was being written to it."""
    home, temporary = str(workspace.home()), tempfile.gettempdir()
    store = str(Path(os.environ.get("MOOD_STORAGE") or f"{home}/store").expanduser().absolute())
    place = Path(error.filename or fullest_disk(store, home, temporary))
    if place.is_relative_to(store):
        fix = " (`mood cache` shows what takes it), or set MOOD_STORAGE to a larger disk"
    elif place.is_relative_to(home):
        fix = ", or set MOOD_HOME to a larger disk"
    else:
        fix = ", or " + ("set TMPDIR" if place == Path(temporary) else "write") + " to another disk"
    return (
        f"The disk that holds {place} is full. Free some space{fix}. "
        "Then run the same command to continue."
    )
