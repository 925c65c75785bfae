"""Writes api.md from the docstrings: `make docs`."""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ood_models.detectors import DETECTORS

SECTIONS = {
    "Detecting": ["ood_models:OODDetector", "ood_models:features_of", "ood_models:audit"],
    "scikit-learn": ["ood_models:EmbeddingDetector"],
    "Features": ["ood_models.features.embeddings:Features", "ood_models.features.embeddings:Head"],
    "Base classes": [
        "ood_models.detectors:Detector",
        "ood_models.features.readouts:Readout",
        "ood_models.features.readouts:ForwardPass",
        "ood_models.training.objectives.base:Objective",
    ],
    "Training without Ray": [
        "ood_models.settings.recipes:make_recipe",
        "ood_models.networks.resolve:resolve_network",
        "ood_models.training.job:Job.of",
        "ood_models.training.loop:train",
    ],
    "Errors": ["ood_models.errors:UserError", "ood_models.errors:PartialFailure"],
}


def signature(function: Any) -> str:
    """The parameters' names and defaults, without their types."""
    parameters = inspect.signature(function).parameters.values()
    shown = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(shown)))


def describe(path: str) -> Iterator[str]:
    """A heading, the docstring and, for a class, its documented members."""
    thing = pkgutil.resolve_name(path)
    call = "" if inspect.isclass(thing) and not path.startswith("ood_models:") else signature(thing)
    yield f"### `{path.replace(':', '.')}{call}`"
    yield inspect.cleandoc(thing.__doc__)
    for name in vars(thing) if inspect.isclass(thing) else ():
        member = getattr(thing, name)
        is_code = inspect.isroutine(member) or isinstance(member, property)
        if (
            is_code
            and not name.startswith("set_")
            and member.__doc__
            and (name[0] != "_" or name in ("_fit", "_score"))
        ):
            call = signature(member) if callable(member) else ""
            yield f"- **`{name}{call}`** {' '.join(member.__doc__.split())}"


def page() -> str:
    parts = [
        "# Python API",
        "Made from the docstrings by `make docs`. [Services](services.md) lists the flows.",
    ]
    for title, paths in SECTIONS.items():
        parts += [f"## {title}", *(part for path in paths for part in describe(path))]
    parts.append("## Detectors")
    for name, kind in DETECTORS.items():
        parts += [
            f"### `{name}{signature(kind).removesuffix('()')}`",
            inspect.cleandoc(kind.__doc__ or ""),
        ]
    return re.sub(r"(?m)^(- .*)\n\n(?=- )", r"\1\n", "\n\n".join(parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
