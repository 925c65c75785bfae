"""`mood list`: what can be named on the command line."""

import inspect
from dataclasses import asdict
from typing import Any

from ood_models.data.catalog import CATALOG
from ood_models.detectors import DETECTORS
from ood_models.settings import Settings, SweepSettings, flag


def show() -> None:
    sections = {
        "Datasets": {name: entry.about for name, entry in CATALOG.items()},
        "Detectors": {name: _describe(kind) for name, kind in DETECTORS.items()},
        "Presets of sweep": _presets(SweepSettings),
    }
    for title, rows in sections.items():
        print(title, *(f"  {name:<22}{text}" for name, text in rows.items()), "", sep="\n")


def _describe(detector: type) -> str:
    summary = inspect.cleandoc(detector.__doc__ or "").splitlines()[0]
    options = ", ".join(asdict(detector()))
    return f"{summary} Options: {options}." if options else summary


def _presets(kind: type[Settings]) -> dict[str, str]:
    return {
        name: " ".join(_as_flag(*item) for item in values.items()) or "The defaults in --help."
        for name, values in kind.PRESETS.items()
    }


def _as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return " ".join([flag(name), *map(str, value if isinstance(value, tuple) else [value])])
