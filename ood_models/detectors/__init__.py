"""Detectors by name. A new one is a file in this folder and a line in DETECTORS."""

import tomllib
from dataclasses import fields

from ood_models.detectors.base import Detector
from ood_models.detectors.knn import KNN
from ood_models.detectors.mahalanobis import Mahalanobis
from ood_models.errors import UserError, unknown

DETECTORS: dict[str, type[Detector]] = {
    "mahalanobis": Mahalanobis,
    "knn": KNN,
}


def make_detector(spec: str) -> Detector:
    """An unfitted detector from `name` or `name:option=value,…`, such as `knn:k=20`."""
    name, _, listed = spec.partition(":")
    if name not in DETECTORS:
        raise unknown("detector", name, DETECTORS)
    try:
        options = tomllib.loads(listed.replace(",", "\n"))
    except tomllib.TOMLDecodeError:
        raise UserError(f"Cannot read the options in {spec!r}. Write them like knn:k=20.") from None
    types = {field.name: field.type for field in fields(DETECTORS[name])}
    for option, value in options.items():
        if option not in types:
            raise unknown(f"option of {name}:", option, types)
        stand_ins = (value, float(value)) if type(value) is int else (value,)
        if not any(isinstance(each, types[option]) for each in stand_ins):  # type: ignore[arg-type]
            raise UserError(f"{value!r} is the wrong kind of value for {option} in {spec!r}.")
    return DETECTORS[name](**options)
