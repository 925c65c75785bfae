"""The `mood` command. Heavy imports wait until a command runs, so that `--help` is quick."""

import inspect
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from mood.flows.parameters import parameters
from ood_models.settings import (
    BenchmarkSettings,
    FitSettings,
    Options,
    ScoreSettings,
    SweepSettings,
    TrainSettings,
    TuneSettings,
    flag,
)

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

app = typer.Typer(
    help="Does this image belong with my data? Out-of-distribution detection as a pipeline.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


class ListsCommand(TyperCommand):
    """After DATA, `--classes a b` means `--classes a --classes b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: dict[str, Any] = {o: p for p in self.params for o in p.opts if o.startswith("-")}
        wanted = sum(param.param_type_name == "argument" for param in self.params)
        spelt_out, last, awaits_value = [], None, False
        for word in args:
            if awaits_value:
                awaits_value = False
            elif word.startswith("-"):
                last = options.get(word.partition("=")[0])
                awaits_value = last is not None and not last.is_flag and "=" not in word
            elif wanted:
                wanted, last = wanted - 1, None
            elif last is not None and last.multiple:
                spelt_out.append(last.opts[0])
            spelt_out.append(word)
        return super().parse_args(ctx, spelt_out)


def flow_command(name: str, kind: type[Options], about: str) -> None:
    """Register a command with the settings' arguments, and a flag for each other setting."""

    def command(as_json: bool, **given: Any) -> None:
        from mood.flows.cli import commands

        if name == "score":
            commands.score(given, as_json)
        else:
            commands.run(name, given, as_json)

    keyword, listed = inspect.Parameter.KEYWORD_ONLY, []
    for each in parameters(kind):
        if each.argument:
            shown = "DATA" if each.name == "dataset" else each.name.upper()
            argument = typer.Argument(metavar=shown, help=each.help.partition(" Default:")[0])
            annotation: Any = Annotated[list[str] if each.repeats else str, argument]
            listed.append(inspect.Parameter(each.name, keyword, annotation=annotation))
            continue
        one = str if each.type == int | str | None else each.type  # Typer takes no unions.
        accepted = (list[one] if each.repeats else one) | None  # type: ignore[valid-type]
        names = flag(each.name) + (f"/{flag(f'no_{each.name}')}" if each.type is bool else "")
        option: Any = Annotated[accepted, typer.Option(names, help=each.help)]
        listed.append(inspect.Parameter(each.name, keyword, default=None, annotation=option))
    listed.append(inspect.Parameter("as_json", keyword, default=False, annotation=AsJson))
    command.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in listed}
    app.command(name, cls=ListsCommand, help=about)(command)


flow_command(
    "sweep",
    SweepSettings,
    "Treat each class in turn as normal, and measure how well the others are rejected.",
)
flow_command(
    "benchmark",
    BenchmarkSettings,
    "Treat a whole dataset as normal, and measure how well other datasets are rejected.",
)
flow_command("train", TrainSettings, "Run one training stage on Ray Train.")
flow_command("tune", TuneSettings, "Search a recipe's settings with Ray Tune, on validation data.")
flow_command("fit", FitSettings, "Make a calibrated detector from your own images.")
flow_command("score", ScoreSettings, "Score images with a saved detector. No service is started.")


@app.command()
def export(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A sweep's or benchmark's MLflow run id.")
    ],
    out: Annotated[str, typer.Option(help="The folder to save the detector in.")],
    name: Annotated[
        str | None,
        typer.Option(
            "--class", "--network", help="A sweep's normal class, or a benchmark's network."
        ),
    ] = None,
    detector: Annotated[str | None, typer.Option(help="The run's first if unset.")] = None,
    seed: Annotated[int | None, typer.Option(help="The run's first if unset.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a detector.")] = False,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run the Python code that the run names.")
    ] = False,
) -> None:
    """Save a detector from a sweep or a benchmark, as `mood fit` saves one."""
    from mood.flows.cli import commands

    commands.export(run, out, name, detector, seed, overwrite, trust_code)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="MLflow run ids.")],
    as_json: AsJson = False,
) -> None:
    """Set sweeps or benchmarks side by side, with paired intervals on their differences."""
    from mood.flows.cli import commands

    commands.compare(runs, as_json)


@app.command()
def up(
    ray: Annotated[bool, typer.Option("--ray", help="Also start a Ray head for jobs.")] = False,
    prefect_port: int = 4200,
    mlflow_port: int = 5000,
    ray_port: int = 8265,
) -> None:
    """Serve the Prefect UI, the MLflow UI and the deployments on loopback, until Ctrl-C."""
    from mood.flows.cli import commands

    commands.up(prefect_port, mlflow_port, ray_port if ray else None)


@app.command()
def deploy(
    pool: Annotated[str, typer.Option(help="The work pool; made if it is missing.")] = "mood",
    limit: Annotated[int, typer.Option(min=1, help="Runs of a deployment at once.")] = 1,
) -> None:
    """Register the deployments at PREFECT_API_URL, with this shell's services and storage."""
    from mood.flows.cli import commands

    commands.deploy(pool, limit)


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
    from mood.flows.cli import commands

    commands.cache(prune, older_than)


@app.command("list")
def list_choices() -> None:
    """Show the datasets, detectors, methods, recipes and presets."""
    from mood.flows.cli import listing

    listing.show()
