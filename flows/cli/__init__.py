"""The `mood` command. Heavy imports wait until a command runs, so that `--help` is quick."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from mood.flows.catalog import DEPLOYMENTS, FLOWS
from mood.flows.cli.flow_command import AsJson, add_flow_command
from ood_models.settings.serving import SAVED

TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the Python code that it names.")]
app = typer.Typer(
    help="Does this image belong with my data? Out-of-distribution detection as a pipeline.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in FLOWS:
    add_flow_command(app, command)


@app.callback(invoke_without_command=True)
def main(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print("mood", metadata.version("mood-ood"))


@app.command()
def export(
    run: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A sweep's or benchmark's MLflow run id, or a saved detector."
        ),
    ],
    out: Annotated[str | None, typer.Option(help="The folder to save the detector in.")] = None,
    onnx: Annotated[str | None, typer.Option(help="The ONNX file to write it as.")] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--class", "--network", help="A sweep's normal class, or a benchmark's network."
        ),
    ] = None,
    detector: Annotated[str | None, typer.Option(help="The run's first if unset.")] = None,
    seed: Annotated[int | None, typer.Option(help="The run's first if unset.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what is there.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Save a run's detector as `mood fit` saves one, or any detector as ONNX."""
    from mood.flows.cli.session import printable, session

    with session("export") as screen:
        from mood.infra.workspace.locations import run_folder
        from ood_models.errors import UserError
        from ood_models.serving.export import export
        from ood_models.serving.saved_detector import SavedDetector

        if not (out or onnx):
            raise UserError("Name a folder with --out, or a file with --onnx.")
        if "/" in run or Path(run).exists():
            if name or detector or seed is not None:
                raise UserError("--class, --detector and --seed choose among a run's detectors.")
            saved = SavedDetector.load(run, trust_code)
        else:
            saved = export(run_folder(run), name, detector, seed, trust_code)
        if onnx:
            from ood_models.onnx.graph import export_onnx

            export_onnx(saved, onnx, overwrite)
        if out:
            saved.save(out, overwrite)
        for place in filter(None, (out, onnx)):
            screen.out.print(printable(f"Saved {saved.spec} to {place}"), soft_wrap=True)


@app.command()
def info(
    detector: Annotated[str, typer.Argument(metavar="DETECTOR", help=SAVED)],
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Say what a saved detector is, what it was fitted on, and which one it was updated from."""
    from mood.flows.cli.session import any_workspace, session, show

    with any_workspace(), session("info") as screen:
        from ood_models.reports import info
        from ood_models.serving.saved_detector import SavedDetector

        summary = info.describe(SavedDetector.load(detector, trust_code))
        show(screen, summary, as_json, info.tables(summary))


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="MLflow run ids.")],
    as_json: AsJson = False,
) -> None:
    """Set sweeps or benchmarks side by side, with paired intervals on their differences."""
    from mood.flows.cli.session import session, show

    with session("compare") as screen:
        from mood.infra.workspace.locations import run_folder
        from ood_models.reports import compare

        summary = compare.compare({run: run_folder(run) for run in runs})
        show(screen, summary, as_json, compare.tables(summary))


@app.command()
def up(
    ray: Annotated[bool, typer.Option("--ray", help="Also start a Ray head for jobs.")] = False,
    prefect_port: int = 4200,
    mlflow_port: int = 5000,
    ray_port: int = 8265,
) -> None:
    """Serve the Prefect UI, the MLflow UI and the deployments on loopback, until Ctrl-C."""
    from mood.flows.cli.session import session
    from mood.infra import workspace

    with session("up") as screen, suppress(KeyboardInterrupt):
        from mood.infra.services.up import up as start

        with start(DEPLOYMENTS, prefect_port, mlflow_port, ray_port if ray else None) as stack:
            places = stack.addresses | {
                "Storage": workspace.storage(),
                "Logs": str(screen.log.parent),
            }
            lines = [f"{name:<14} {place}" for name, place in places.items()]
            lines += [f"\n{what}:\n  {line}" for what, line in stack.commands.items()]
            screen.out.print("\n".join([*lines, "\nReady. Ctrl-C stops it all."]), soft_wrap=True)
            stack.watch()


@app.command()
def deploy(
    pool: Annotated[str, typer.Option(help="The work pool; made if it is missing.")] = "mood",
    limit: Annotated[int, typer.Option(min=1, help="Runs of a deployment at once.")] = 1,
) -> None:
    """Register the deployments at PREFECT_API_URL, with this shell's services and storage."""
    from mood.flows.cli.session import session

    with session("deploy") as screen:
        from mood.infra.services.deployments import register

        lines = [f"{name}={value}" for name, value in register(DEPLOYMENTS, pool, limit).items()]
        lines.append(f"Registered {', '.join(f'mood/{name}' for name in DEPLOYMENTS)}.")
        lines.append(f"Run them with: prefect worker start --pool {shlex.quote(pool)}")
        screen.out.print("\n".join(lines), soft_wrap=True)


@app.command()
def cache(
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove what can be computed again.")
    ] = False,
    older_than: Annotated[
        float, typer.Option(min=0, metavar="DAYS", help="Prune only what was made this long ago.")
    ] = 0,
) -> None:
    """Show what takes space in the storage."""
    from rich.filesize import decimal

    from mood.flows.cli.session import Table, draw, session
    from mood.infra import workspace

    with session("cache") as screen:
        from mood.infra.workspace import pruning

        if prune:
            screen.out.print(f"Freed {decimal(pruning.prune(older_than))}")
        about, title = (
            pruning.CACHED | pruning.KEPT,
            workspace.without_credentials(workspace.storage()),
        )
        rows = [
            [kind, about[kind], "yes" if kind in pruning.CACHED else "no", decimal(size)]
            for kind, size in sorted(pruning.sizes().items(), key=lambda item: -item[1])
        ]
        screen.out.print(draw(Table(title, ["Kind", "Holds", "Pruned", "Size"], rows, labels=3)))


@app.command("list")
def list_choices() -> None:
    """Show the datasets, detectors, methods, recipes and presets."""
    from mood.flows.cli import listing

    listing.show()
