"""What the commands do once their arguments are parsed: check, run, show."""

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table as RichTable

from mood.flows.parameters import resolve
from mood.infra import prefect_server, terminal, workspace
from mood.infra.process import ServiceError
from mood.infra.terminal import Terminal, printable, progress
from ood_models.errors import PartialFailure, UserError
from ood_models.reports.tables import Table
from ood_models.settings import SweepSettings

if TYPE_CHECKING:
    from ood_models.reports.sweep import Summary

DEPLOYMENTS = {"one-class-sweep": "mood.flows.sweep:one_class_sweep"}
TERMINAL_COLUMNS = ("auroc", "interval", "fpr95", "tpr", "ood_rejected")


def sweep(given: dict[str, Any], as_json: bool) -> None:
    with _session("sweep") as screen:
        settings = resolve(SweepSettings, given)
        from ood_models.data.datasets import locate

        source = locate(settings.dataset, workspace.folder("datasets"), settings.imagenet, progress)
        with progress("Checking the data and the backbone", None):
            from ood_models.plans import plan_sweep

            plan_sweep(settings, source, progress)
            from mood.flows.sweep import one_class_sweep
            from ood_models.reports import sweep as report

        def show(summary: "Summary") -> None:
            tables = report.tables(summary, TERMINAL_COLUMNS)
            _show(screen, summary, as_json, report.headline(summary), tables)

        _run(one_class_sweep, given, show)


def up(prefect_port: int, mlflow_port: int, ray_port: int | None) -> None:
    with _session("up") as screen, suppress(KeyboardInterrupt):
        from mood.infra.up import up as start

        with start(DEPLOYMENTS, prefect_port, mlflow_port, ray_port) as stack:
            places = stack.addresses | {
                "Storage": workspace.storage(),
                "Logs": str(screen.log.parent),
            }
            lines = [f"{name:<14} {place}" for name, place in places.items()]
            lines += [f"\n{what}:\n  {line}" for what, line in stack.commands.items()]
            screen.out.print("\n".join([*lines, "\nReady. Ctrl-C stops it all."]), soft_wrap=True)
            stack.watch()


def _run(flow: Callable[..., Any], given: dict[str, Any], show: Callable[[Any], None]) -> None:
    # The results are shown while an embedded server is still shutting down.
    with prefect_server.prefect_api():
        try:
            show(flow(**given))
        except PartialFailure as failure:
            if failure.summary:
                show(failure.summary)
            raise


def _show(
    screen: Terminal, summary: "Summary", as_json: bool, headline: str, tables: list[Table]
) -> None:
    for note in summary["notes"]:
        screen.err.print(printable(note), style="yellow", soft_wrap=True)
    if as_json:
        print(json.dumps(summary), file=screen.out.file, flush=True)
        return
    for table in tables:
        screen.out.print(_drawn(table))
    screen.out.print(printable(headline), style="bold", soft_wrap=True)
    places = {
        "Report": summary["report"],
        "Scores": summary["scores"],
        "MLflow": f"run {summary['mlflow_run_id']}; `mood up` serves the UI",
        "Log": screen.log,
    }
    for name, place in places.items():
        screen.out.print(f"{name:<7} {place}", soft_wrap=True)


def _drawn(table: Table) -> RichTable:
    drawn = RichTable(
        title=printable(table.title), title_justify="left", box=box.SIMPLE, pad_edge=False
    )
    drawn.add_column(printable(table.header[0]), overflow="fold")
    for heading in table.header[1:]:
        drawn.add_column(printable(heading), justify="right", overflow="fold")
    for remaining, row in zip(range(len(table.rows), 0, -1), table.rows, strict=True):
        drawn.add_row(*map(printable, row), style="bold" if remaining <= table.totals else None)
    return drawn


@contextmanager
def _session(command: str) -> Iterator[Terminal]:
    """Library output goes to a file, and each way of failing gets one message and its exit code."""
    errors = terminal.console(sys.stderr)
    # A shell starts a background job with Ctrl-C ignored; it should still stop us cleanly.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    log = None
    try:
        os.environ.update(prefect_server.local_settings())
        workspace.storage()
        screen = terminal.take_over(command)
        errors, log = screen.err, screen.log
        yield screen
        return
    except KeyboardInterrupt:
        message, code = "Interrupted. Run the same command to continue.", 130
    except UserError as error:
        message, code = f"Error: {error}", 2
    except (PartialFailure, ServiceError) as error:
        message, code = f"Error: {error}", 1
    except Exception as error:
        traceback.print_exc()
        message, code = f"Error: {type(error).__name__}: {error}\nThe traceback is in {log}", 1
    errors.print(printable(message), style="red", soft_wrap=True)
    sys.exit(code)
