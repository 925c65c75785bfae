"""What the commands do once their arguments are parsed: check, run, show."""

import importlib
import json
import os
import pkgutil
import shlex
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rich import box
from rich.filesize import decimal
from rich.table import Table as RichTable

from mood.flows.parameters import resolve
from mood.infra import workspace
from mood.infra.services import prefect_server, proxies
from mood.infra.services.launcher import reduce_garbage_collection
from mood.infra.services.process import ServiceError
from mood.infra.workspace import terminal
from mood.infra.workspace.terminal import Terminal, printable, progress
from ood_models.errors import PartialFailure, RateExceeded, UserError
from ood_models.reports.tables import Table
from ood_models.settings import (
    BenchmarkSettings,
    FitSettings,
    ScoreSettings,
    Settings,
    SweepSettings,
    TrainSettings,
    TuneSettings,
)
from ood_models.settings.recipes import STAGES
from ood_models.storage.destination import DISK_FULL, fullest_disk

if TYPE_CHECKING:
    from ood_models.reports.records import Summary


class Command(NamedTuple):
    """The flow and its report are named, not imported: each takes seconds to load."""

    settings: type[Settings]
    flow: str
    tables: str

    def load(self) -> tuple[Any, Any]:
        importlib.import_module("mlflow")
        return pkgutil.resolve_name(self.flow), pkgutil.resolve_name(self.tables)


COMMANDS = {
    "sweep": Command(
        SweepSettings, "mood.flows.sweep:one_class_sweep", "ood_models.reports.sweep:tables"
    ),
    "benchmark": Command(
        BenchmarkSettings, "mood.flows.benchmark:benchmark", "ood_models.reports.benchmark:tables"
    ),
    "train": Command(
        TrainSettings, "mood.flows.training:train", "ood_models.reports.training:tables"
    ),
    "tune": Command(TuneSettings, "mood.flows.tune:tune", "ood_models.reports.tune:tables"),
    "fit": Command(FitSettings, "mood.flows.fit:fit", "ood_models.reports.fit:tables"),
}
DEPLOYMENTS = {
    "score": ("mood.flows.fit:score", {}),
    "one-class-sweep": (COMMANDS["sweep"].flow, {}),
    **{name: (command.flow, {}) for name, command in COMMANDS.items() if name != "sweep"},
    **{name: (COMMANDS["train"].flow, {"recipe": name}) for name in (*STAGES, "finetune")},
}
PLACES = {"output": "Output", "report": "Report", "scores": "Scores", "serve": "Serve"}


def run(name: str, given: dict[str, Any], as_json: bool) -> None:
    command = COMMANDS[name]
    with _session(name) as screen:
        settings = resolve(command.settings, given)
        with progress("Checking the data and the network", None):
            from mood.infra.workspace.locations import find_data

            source = find_data(settings.dataset, settings)  # A typo need not wait for PyTorch.
            from mood.tasks.planner import make_plan, planned_ahead

            planned_ahead[settings] = make_plan(settings, source)
        # The results are shown while an embedded server is still shutting down.
        with prefect_server.prefect_api(meanwhile=command.load):
            flow, tables = command.load()
            try:
                _show(screen, flow(**given), as_json, tables)
            except PartialFailure as failure:
                if failure.summary:
                    _show(screen, failure.summary, as_json, tables)
                raise


def score(given: dict[str, Any], as_json: bool) -> None:
    with _any_workspace(), _session("score") as screen:
        settings = resolve(ScoreSettings, given)
        from ood_models.serving.batch import score_files

        summary = score_files(settings, workspace.storage(), progress)
        _show(screen, summary, as_json, lambda summary, brief: [])
        settings.gate(summary["rate"])


def export(
    run: str,
    out: str,
    name: str | None,
    detector: str | None,
    seed: int | None,
    overwrite: bool,
    trust_code: bool,
) -> None:
    with _session("export") as screen:
        from mood.infra.workspace.locations import run_folder
        from ood_models.serving.export import export as find

        bundle = find(run_folder(run), name, detector, seed, trust_code)
        bundle.save(out, overwrite)
        screen.out.print(printable(f"Saved {bundle.spec} to {out}"), soft_wrap=True)


def compare(runs: list[str], as_json: bool) -> None:
    with _session("compare") as screen:
        from mood.infra.workspace.locations import run_folder
        from ood_models.reports import compare as report

        _show(
            screen, report.compare({run: run_folder(run) for run in runs}), as_json, report.tables
        )


def deploy(pool: str, limit: int) -> None:
    with _session("deploy") as screen:
        from mood.infra.services.deployments import register

        lines = [f"{name}={value}" for name, value in register(DEPLOYMENTS, pool, limit).items()]
        lines.append(f"Registered {', '.join(f'mood/{name}' for name in DEPLOYMENTS)}.")
        lines.append(f"Run them with: prefect worker start --pool {shlex.quote(pool)}")
        screen.out.print("\n".join(lines), soft_wrap=True)


def cache(prune: bool, older_than: float) -> None:
    with _session("cache") as screen:
        from mood.infra.workspace import pruning as store

        if prune:
            screen.out.print(f"Freed {decimal(store.prune(older_than))}")
        rows = [
            [
                kind,
                (store.CACHED | store.KEPT)[kind],
                "yes" if kind in store.CACHED else "no",
                decimal(size),
            ]
            for kind, size in sorted(store.sizes().items(), key=lambda item: -item[1])
        ]
        header = ["Kind", "Holds", "Pruned", "Size"]
        screen.out.print(
            _drawn(
                Table(workspace.without_credentials(workspace.storage()), header, rows, labels=3)
            )
        )


def up(prefect_port: int, mlflow_port: int, ray_port: int | None) -> None:
    with _session("up") as screen, suppress(KeyboardInterrupt):
        from mood.infra.services.up import up as start

        with start(DEPLOYMENTS, prefect_port, mlflow_port, ray_port) as stack:
            places = stack.addresses | {
                "Storage": workspace.storage(),
                "Logs": str(screen.log.parent),
            }
            lines = [f"{name:<14} {place}" for name, place in places.items()]
            lines += [f"\n{what}:\n  {line}" for what, line in stack.commands.items()]
            screen.out.print("\n".join([*lines, "\nReady. Ctrl-C stops it all."]), soft_wrap=True)
            stack.watch()


def _show(
    screen: Terminal, summary: "Summary", as_json: bool, tables: Callable[..., list[Table]]
) -> None:
    for note in summary["notes"]:
        screen.err.print(printable(note), style="yellow", soft_wrap=True)
    if as_json:
        print(json.dumps(summary), file=screen.out.file, flush=True)
        return
    for table in tables(summary, brief=True):
        screen.out.print(_drawn(table))
    screen.out.print(printable(summary["headline"]), style="bold", soft_wrap=True)
    places = {name: summary[key] for key, name in PLACES.items() if key in summary}
    if "mlflow_run_id" in summary:
        places["MLflow"] = f"run {summary['mlflow_run_id']}; `mood up` serves the UI"
        places["Log"] = screen.log
    for name, place in places.items():
        screen.out.print(printable(f"{name:<7} {place}"), soft_wrap=True)


def _drawn(table: Table) -> RichTable:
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
def _any_workspace() -> Iterator[None]:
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
    """Names the disk, with advice that fits what was being written to it."""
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


@contextmanager
def _session(command: str) -> Iterator[Terminal]:
    """Library output goes to a file, and each way of failing gets one message and its exit code."""
    errors = terminal.console(sys.stderr)
    # A shell starts a background job with Ctrl-C ignored; it should still stop us cleanly.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    reduce_garbage_collection()
    log = None
    try:
        proxies.bypass_for_loopback()
        os.environ.update(prefect_server.local_settings())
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
