"""`mood list`: what can be named on the command line."""

import inspect
from dataclasses import asdict
from typing import Any

from ood_models.data.sources.catalog import CATALOG
from ood_models.detectors import DETECTORS
from ood_models.patches.inspector import PATCH_DETECTORS
from ood_models.settings import Settings, StartSettings, SweepSettings, flag
from ood_models.settings.methods import METHODS
from ood_models.settings.recipes import OBJECTIVES, RECIPES, SCHEDULES


def show() -> None:
    """Print each section, with a line for each name."""
    sections = {
        "Datasets": {name: entry.about for name, entry in CATALOG.items()},
        "Detectors": {name: _describe(kind) for name, kind in DETECTORS.items()},
        "Patch detectors": {name: _describe(kind) for name, kind in PATCH_DETECTORS.items()},
        "Methods of sweep and benchmark": {name: method.about for name, method in METHODS.items()},
        "Recipes": dict.fromkeys(OBJECTIVES, "That objective, with its defaults.")
        | {name: about for name, (about, _) in RECIPES.items()},
        "Schedules": {name: _as_options(values) for name, values in SCHEDULES.items()},
        "Presets of sweep": _presets(SweepSettings),
        "Presets of benchmark, train and tune": _presets(StartSettings),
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


def _as_options(values: dict[str, Any]) -> str:
    return ",".join(
        f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in values.items()
    )


def _as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return " ".join([flag(name), *map(str, value if isinstance(value, tuple) else [value])])
