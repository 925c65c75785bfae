"""From flags, flow parameters and a config file to one checked settings object."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from ood_models.errors import UserError
from ood_models.settings import Options, flag

S = TypeVar("S", bound=Options)


@dataclass(frozen=True)
class Parameter:
    """One setting, as a flag or a flow parameter."""

    name: str
    type: Any  # of one value
    repeats: bool
    help: str
    argument: bool = False


def parameters(kind: type[Options]) -> Iterator[Parameter]:
    """The settings, then `config`. In every interface their default is None, meaning not set."""
    order = {name: position for position, name in enumerate(kind.ARGUMENTS)}
    for field in sorted(fields(kind), key=lambda field: order.get(field.name, len(order))):
        repeats = get_origin(field.type) is tuple
        shown = " ".join(map(str, field.default)) if repeats else field.default  # type: ignore[arg-type]
        default = "" if shown is None or shown is False or shown == "" else f" Default: {shown}."
        one = get_args(field.type)[0] if repeats else field.type
        argument = field.name in order
        yield Parameter(field.name, one, repeats, field.metadata["help"] + default, argument)
    yield Parameter("config", str, False, "A TOML file of these settings. Flags win over it.")


def resolve(kind: type[S], given: Mapping[str, Any]) -> S:
    """Checked settings: what was given, else the config file's, the preset's or the default."""
    from pydantic import TypeAdapter, ValidationError

    given = {name: value for name, value in given.items() if value is not None}
    chosen = (read_config(given.pop("config")) if "config" in given else {}) | given
    values = kind.completed(chosen)
    known = {parameter.name: parameter for parameter in parameters(kind)}
    for name, value in values.items():
        repeats, is_text = known[name].repeats, known[name].type in (str, str | None)
        items = value if repeats else [value]
        # JSON and TOML turn a class named 3 into a number, and Python callers pass paths.
        items = [str(v) if is_text and isinstance(v, int | Path) else v for v in items]
        if known[name].type is not float:  # A mean's channels may be equal.
            items = [v for i, v in enumerate(items) if v not in items[:i]]
        values[name] = items if repeats else items[0]
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        if not problem["loc"]:
            raise problem["ctx"]["error"] from None
        name = flag(str(problem["loc"][0]))
        raise UserError(f"{name}: {problem['msg']}, not {problem['input']!r}.") from None


def read_config(path: str) -> dict[str, Any]:
    """A TOML file's settings. Keys may have dashes, as flags do."""
    try:
        table = tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as UTF-8 TOML: {error}") from error
    return {name.replace("-", "_"): value for name, value in table.items()}
