"""A run's name and tags, from what sets it apart."""

from dataclasses import fields
from pathlib import PurePath
from typing import Any

from ood_models.settings.base import Options

LONGEST_NAME = 120
# These change no result.
UNNAMED = ("overwrite", "trust_code", "register", "save_every", "imagenet", "gallery", "maps")


def run_tags(settings: Options) -> list[str]:
    """What the run works on, its command and any preset."""
    subject = "dataset" if "dataset" in settings.ARGUMENTS else settings.ARGUMENTS[0]
    parts = _short(getattr(settings, subject)), settings.COMMAND, getattr(settings, "preset", "")
    return list(filter(None, parts))


def run_name(settings: Options) -> str:
    """Such as `cifar10 · sweep · fast · detector knn`: its tags, then each setting that differs."""
    values, parts = vars(settings), run_tags(settings)
    usual = {each.name: each.default for each in fields(settings)}
    usual |= settings.defaults(
        {k: values[k] for k in ("preset", "method", "recipe") if k in values}
    )
    for name, value in values.items():
        if name == "recipe":
            parts.insert(2, _short(value))
        elif value != usual[name] and name not in (
            "preset",
            settings.ARGUMENTS[0],
            "dataset",
            *UNNAMED,
        ):
            words = name.replace("_", " ")
            is_flag = isinstance(value, bool)
            parts.append(
                f"{'' if value else 'no '}{words}" if is_flag else f"{words} {_short(value)}"
            )
    name = " · ".join(parts)
    return name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…"


def _short(value: Any) -> str:
    """A value as text, with only the last part of any path."""
    if isinstance(value, tuple):
        return ", ".join(map(_short, value))
    return PurePath(str(value)).name or str(value)
