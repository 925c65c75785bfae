"""Reading a model's weights from any training script's checkpoint, without running pickled code."""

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
from ood_models.networks.layouts import State, to_timm_layout

AVERAGED = re.compile(r"(?i)(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])")
USUAL_PREFIXES = ("", "state_dict.", "model_state_dict.", "model.")  # These win a tie, in order.
LEGACY_PICKLES = 4  # The old, unzipped format has three short pickles, then the checkpoint's.


@dataclass(frozen=True)
class Weights:
    """A state dict read from a checkpoint."""

    state: State
    averaged: str = ""  # the checkpoint's entry of averaged weights, if those were taken


def read_weights(path: Path, wanted: Collection[str], averaged: bool = True) -> Weights:
    """Read the part of a checkpoint that has most of the `wanted` names, without its prefix.

    If `averaged`, a moving average of that model is preferred, as timm prefers it.
    """
    tensors = _read_tensors(path)
    wanted, matches = set(wanted), Counter[str]()
    for name in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        matches.update(name[:start] for start in starts if name[start:] in wanted)
    if not matches:  # Another layout, which timm may know how to convert.
        matches.update(p for p in USUAL_PREFIXES[1:] if any(name.startswith(p) for name in tensors))
        return Weights(_strip_prefix(tensors, next(iter(matches), "")))
    most = max(matches.values())
    raw = [p for p, count in matches.items() if count == most and not AVERAGED.search(p)]
    # An average may leave out the buffers, which then come from the raw model.
    means = [p for p, count in matches.items() if 2 * count >= most and AVERAGED.search(p)]
    state = _select_model(tensors, raw, path) if raw else {}
    if not means or (raw and not averaged):
        return Weights(state)
    return Weights(state | _select_model(tensors, means, path), means[0].rstrip("."))


def _select_model(tensors: State, prefixes: list[str], path: Path) -> State:
    """The state dict under one of `prefixes`: a usual one, or the only one. Refuses to guess."""
    usual = [each for each in USUAL_PREFIXES if each in prefixes]
    if not usual and len(prefixes) > 1:
        raise UserError(f"{path} holds several models ({list_names(prefixes)}). Save one alone.")
    return _strip_prefix(tensors, (usual or prefixes)[0])


def _strip_prefix(tensors: State, prefix: str) -> State:
    """The tensors under `prefix`, named without it. SWA's counter `n_averaged` is dropped."""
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
    return to_timm_layout(dict(_flatten(content)))


def _flatten(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield (dotted name, tensor) for every tensor in nested mappings."""
    for key, value in content.items():
        # DataParallel and torch.compile put their own names in front of a model's.
        name = prefix + re.sub(r"^(module\.|_orig_mod\.)+|_orig_mod\.", "", str(key))
        if isinstance(value, torch.Tensor):
            yield name, value.detach()
        elif isinstance(value, Mapping):
            yield from _flatten(value, f"{name}.")


class _Stub:
    """Stands in for every class or function that a checkpoint names, so that none of them runs."""

    def __init__(self, *args: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _MappingStub:
    """Stands in for a subclass of dict, as PyTorch unpickles items only into a real dictionary."""

    def __new__(cls, *args: object) -> Any:
        return OrderedDict()


def _unpickle(path: Path) -> Any:
    """Load a PyTorch file safely, with stubs in place of the classes and functions that it names.

    Training scripts save such objects (arguments, metrics, settings) beside the weights.
    """

    def load(stand_ins: list[Any]) -> Any:
        with safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)

    foreign = get_unsafe_globals_in_checkpoint(path) if is_zipfile(path) else _legacy_globals(path)
    try:
        return load([(_Stub, name) for name in foreign])
    except UnpicklingError:
        return load([(_Stub if "numpy" in name else _MappingStub, name) for name in foreign])


def _legacy_globals(path: Path) -> list[str]:
    """The dotted names of the classes and functions in a file of PyTorch's old, unzipped format."""
    with path.open("rb") as file:
        steps = (step for _ in range(LEGACY_PICKLES) for step in pickletools.genops(file))
        return [str(name).replace(" ", ".") for kind, name, _ in steps if kind.name == "GLOBAL"]
