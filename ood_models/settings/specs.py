"""The short texts that name a detector, a readout, a recipe or a piece of the user's own code."""

import importlib
import inspect
import json
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args, get_origin, get_type_hints

from ood_models.errors import UntrustedCode, UserError, unknown_name

T = TypeVar("T")
_importing = threading.RLock()


def build(spec: str, known: Mapping[str, type[T]], base: type[T]) -> T:
    """An instance from a `known` name or `file.py:Class`, followed by any `:option=value,…`."""
    if code := UserCode.parse(spec):
        kind, listed = code.subclass_of(base), code.options
    else:
        name, _, listed = spec.partition(":")
        if name not in known:
            raise unknown_name(base.__name__.lower(), name, known)
        kind = known[name]
    return kind(**read_options(spec, listed, kind))


def read_options(spec: str, listed: str, *kinds: type) -> dict[str, Any]:
    """Parse `listed`, such as `k=20,normalise=false`, into values of the dataclasses' fields."""
    types = {f.name: get_type_hints(kind)[f.name] for kind in kinds for f in fields(kind)}
    options = {}
    for item in filter(None, listed.split(",")):
        option, equals, written = (part.strip() for part in item.partition("="))
        if not equals:
            raise UserError(f"Cannot read the options in {spec!r}. Write them like knn:k=20.")
        option = option.replace("-", "_")
        if option not in types:
            raise unknown_name(f"option in {spec!r}:", option, types)
        try:
            value = json.loads(written)
        except ValueError:
            value = written
        if get_origin(types[option]) is Literal:
            if value not in get_args(types[option]):
                raise unknown_name(f"{option} in {spec!r}:", written, get_args(types[option]))
        elif type(value) is int and isinstance(0.0, types[option]):
            value = float(value)
        elif not isinstance(value, types[option]):
            raise UserError(f"{value!r} is the wrong kind of value for {option} in {spec!r}.")
        options[option] = value
    return options


@dataclass(frozen=True)
class UserCode:
    """An object in the user's Python file or module, from `file.py:name` or `module:name`.

    `load` is the only way in which such code runs, so a spec that does not parse runs none.
    """

    source: str  # the file's path, or the module's name
    name: str
    options: str = ""  # what follows a further colon

    @classmethod
    def parse(cls, spec: str, modules: bool = False) -> Self | None:
        """None if `spec` names no code. Without `modules`, `a:b` is a name with options."""
        source, found, rest = spec.partition(".py:")
        if found:
            source += ".py"
        elif modules and ":" in spec:
            source, _, rest = spec.partition(":")
        else:
            return None
        name, _, options = rest.partition(":")
        return cls(source, name, options)

    @property
    def file(self) -> Path | None:
        """The file's full path, or None for a module."""
        return Path(self.source).expanduser().absolute() if self.source.endswith(".py") else None

    def spec_at(self, file: str | Path) -> str:
        """The spec of the same object and options in another copy of the file."""
        return str(replace(self, source=str(file)))

    def __str__(self) -> str:
        return ":".join(filter(None, (self.source, self.name, self.options)))

    def load(self) -> Any:
        """Run the file or import the module, and return the object."""
        try:
            with _importing:
                if self.file:
                    return getattr(_run_file(self.file, code_version(str(self))), self.name)
                return getattr(importlib.import_module(self.source), self.name)
        except Exception as error:
            raise UserError(f"Cannot load {self}: {type(error).__name__}: {error}") from error

    def subclass_of(self, base: type[T]) -> type[T]:
        """Load the object, which must be a complete subclass of `base`."""
        kind = self.load()
        if not (isinstance(kind, type) and issubclass(kind, base)) or inspect.isabstract(kind):
            raise UserError(
                f"{self.name} in {self.source} must subclass {base.__module__}.{base.__name__} "
                f"and define {', '.join(getattr(base, '__abstractmethods__', ()))}."
            )
        return kind


def require_trust(code: UserCode | None, trusted: bool) -> None:
    """Refuse code that a stored file names, unless the user has agreed to run it."""
    if code and not trusted:
        raise UntrustedCode(
            f"This was saved with its author's code ({code}). If you trust it, pass --trust-code."
        )


def absolute(spec: str) -> str:
    """The spec with any file's path made absolute."""
    code = UserCode.parse(spec)
    return code.spec_at(code.file) if code and code.file else spec


def code_version(spec: str) -> str:
    """The checksum of the file that `spec` names, or an empty text if it names none."""
    code = UserCode.parse(spec)
    return sha256(code.file.read_bytes()).hexdigest() if code and code.file else ""


def _run_file(file: Path, version: str) -> Any:
    """The file as a module. It runs once for each version of its content."""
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
