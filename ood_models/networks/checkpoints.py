"""A model's weights, out of whatever training code saved around them. No pickled code runs."""

import pickletools
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors.torch import load_file
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from ood_models.errors import UserError, list_names
from ood_models.networks.layouts import to_timm_layout

State = dict[str, torch.Tensor]
AVERAGED = re.compile(r"(?i)(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])")
USUAL_PLACES = ("", "state_dict.", "model_state_dict.", "model.")  # These win a tie, in order.
LEGACY_PICKLES = 4  # The old, unzipped format has three short pickles, then the checkpoint's.


@dataclass(frozen=True)
class Weights:
    state: State
    averaged: str = ""  # the checkpoint's entry of averaged weights, if those were taken


def read_weights(path: Path, wanted: Collection[str], averaged: bool = True) -> Weights:
    """The part of a checkpoint that has most of the `wanted` names, without its prefix.

    If `averaged`, a moving average of that model is preferred, as timm prefers it.
    """
    tensors = _read_tensors(path)
    wanted, matches = set(wanted), Counter[str]()
    for name in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        matches.update(name[:start] for start in starts if name[start:] in wanted)
    if not matches:  # Another layout, which timm may know how to convert.
        matches.update(p for p in USUAL_PLACES[1:] if any(name.startswith(p) for name in tensors))
        return Weights(_below(tensors, next(iter(matches), "")))
    most = max(matches.values())
    raw = [p for p, count in matches.items() if count == most and not AVERAGED.search(p)]
    # An average may leave out the buffers, which then come from the raw model.
    means = [p for p, count in matches.items() if 2 * count >= most and AVERAGED.search(p)]
    state = _only_model(tensors, raw, path) if raw else {}
    if not means or (raw and not averaged):
        return Weights(state)
    return Weights(state | _only_model(tensors, means, path), means[0].rstrip("."))


def _only_model(tensors: State, prefixes: list[str], path: Path) -> State:
    if usual := [each for each in USUAL_PLACES if each in prefixes]:
        return _below(tensors, usual[0])
    if len(prefixes) > 1:
        raise UserError(f"{path} holds several models ({list_names(prefixes)}). Save one alone.")
    return _below(tensors, prefixes[0])


def _below(tensors: State, prefix: str) -> State:
    found = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
    return {k: v for k, v in found.items() if k != "n_averaged"}


def _read_tensors(path: Path) -> State:
    """Every tensor in the file, named by the keys that lead to it, joined by dots."""
    try:
        content = load_file(path) if path.suffix == ".safetensors" else _unpickle(path)
        if not isinstance(content, Mapping):
            raise TypeError
    except Exception as error:
        raise UserError(
            f"{path} is not a readable file of weights ({type(error).__name__}). "
            "Save the model's state_dict() alone, as .safetensors or .pth."
        ) from error
    return to_timm_layout(dict(_flattened(content)))


def _flattened(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in content.items():
        # DataParallel and torch.compile put their own names in front of a model's.
        name = prefix + re.sub(r"^(module\.|_orig_mod\.)+|_orig_mod\.", "", str(key))
        if isinstance(value, torch.Tensor):
            yield name, value.detach()
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{name}.")


class _Inert:
    """Stands in for every class or function that a checkpoint names, so that none of them runs."""

    def __init__(self, *args: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _InertMapping:
    """The same for a dictionary's subclass, whose items PyTorch puts only in a real one."""

    def __new__(cls, *args: object) -> Any:
        return OrderedDict()


def _unpickle(path: Path) -> Any:
    """Training scripts save their arguments, metrics and settings beside the weights."""

    def load(stand_ins: list[Any]) -> Any:
        with safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)

    foreign = get_unsafe_globals_in_checkpoint(path) if is_zipfile(path) else _legacy_globals(path)
    try:
        return load([(_Inert, name) for name in foreign])
    except UnpicklingError:
        return load([(_Inert if "numpy" in name else _InertMapping, name) for name in foreign])


def _legacy_globals(path: Path) -> list[str]:
    with path.open("rb") as file:
        steps = (step for _ in range(LEGACY_PICKLES) for step in pickletools.genops(file))
        return [str(name).replace(" ", ".") for kind, name, _ in steps if kind.name == "GLOBAL"]
