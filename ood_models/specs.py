"""The short texts that name a detector, a recipe or a piece of the user's own code."""

import importlib
import importlib.util
import json
import sys
import threading
from dataclasses import fields
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ood_models.errors import UserError, unknown

_importing = threading.RLock()


def read_options(spec: str, listed: str, kind: type) -> dict[str, Any]:
    """`listed`, such as `k=20,normalise=false`, as checked values of the dataclass's fields."""
    hints = get_type_hints(kind)
    types = {field.name: hints[field.name] for field in fields(kind)}
    options = {}
    for item in filter(None, listed.split(",")):
        option, equals, written = (part.strip() for part in item.partition("="))
        if not equals:
            raise UserError(f"Cannot read the options in {spec!r}. Write them like knn:k=20.")
        option = option.replace("-", "_")
        if option not in types:
            raise unknown(f"option in {spec!r}:", option, types)
        try:
            value = json.loads(written)
        except ValueError:
            value = written
        if get_origin(types[option]) is Literal:
            if value not in get_args(types[option]):
                raise unknown(f"{option} in {spec!r}:", written, get_args(types[option]))
        elif type(value) is int and isinstance(0.0, types[option]):
            value = float(value)
        elif not isinstance(value, types[option]):
            raise UserError(f"{value!r} is the wrong kind of value for {option} in {spec!r}.")
        options[option] = value
    return options


def code_file(spec: str) -> Path | None:
    """The file that `file.py:name` means. None for any other text."""
    file, found, _ = spec.partition(".py:")
    return Path(f"{file}.py").expanduser().absolute() if found else None


def absolute(spec: str) -> str:
    """The same text, naming any file so that it is found from anywhere."""
    file = code_file(spec)
    return f"{file}:{spec.partition('.py:')[2]}" if file else spec


def code_version(spec: str) -> str:
    """Changes when the user's file does."""
    file = code_file(spec)
    return sha256(file.read_bytes()).hexdigest() if file else ""


def load_object(spec: str) -> Any:
    """Run the user's `file.py:name`, or import `module:name`."""
    where, _, name = spec.rpartition(":")
    try:
        with _importing:
            file = code_file(spec)
            module = _run_file(file, code_version(spec)) if file else importlib.import_module(where)
        return getattr(module, name)
    except Exception as error:
        raise UserError(f"Cannot load {spec}: {type(error).__name__}: {error}") from error


def _run_file(file: Path, version: str) -> Any:
    name = f"mood_user_{version[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = type(sys)(name)
        module.__file__ = str(file)
        sys.path.append(str(file.parent))  # As when it is run, it may import its neighbours.
        try:
            exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
