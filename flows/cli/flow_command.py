"""A command made from a flow's settings: its flags, their parsing and its help."""

import inspect
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from mood.flows.catalog import FLOWS, SECTIONS
from mood.flows.parameters import parameters
from ood_models.settings import flag

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


class FlowCommand(TyperCommand):
    """A command whose list flags take several values, and whose help is in sections."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """After DATA, `--classes a b` means `--classes a --classes b`."""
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

    def format_options(self, ctx: Any, formatter: Any) -> None:
        entry = FLOWS[str(self.name)]
        rows = {param.name: param.get_help_record(ctx) for param in self.get_params(ctx)}
        with formatter.section("Example"):
            formatter.write_text(f"mood {self.name} {entry.example}")
        first = {"Arguments": " ".join(entry.settings.ARGUMENTS), "Common": entry.common}
        for title, names in (first | SECTIONS | {"Other": " ".join(map(str, rows))}).items():
            if found := [rows.pop(name) for name in names.split() if name in rows]:
                with formatter.section(title):
                    formatter.write_dl(found)


def add_flow_command(app: typer.Typer, name: str) -> None:
    """Register a command with the settings' arguments, and a flag for each other setting."""

    def command(as_json: bool, **given: Any) -> None:
        from mood.flows.cli import commands

        if name == "score":
            commands.score(given, as_json)
        else:
            commands.run(name, given, as_json)

    keyword, listed = inspect.Parameter.KEYWORD_ONLY, []
    for each in parameters(FLOWS[name].settings):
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
    app.command(name, cls=FlowCommand, help=FLOWS[name].about)(command)
