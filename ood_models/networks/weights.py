"""Finding and reading weight files. Nothing here ever unpickles code."""

import hashlib
from functools import cache
from pathlib import Path
from zipfile import is_zipfile

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from ood_models.errors import UserError
from ood_models.progress import Progress

WEIGHTS = "model.safetensors"


def hub_file(repo: str, name: str, progress: Progress) -> Path:
    """A file from Hugging Face. Once it is cached, no connection is made."""
    if isinstance(cached := try_to_load_from_cache(repo, name), str):
        return Path(cached)
    try:
        with progress(f"Downloading {repo}", None):
            return Path(hf_hub_download(repo, name))
    except Exception as error:  # The hub client has no one base class for its failures.
        raise UserError(
            f"Could not download {name} from https://huggingface.co/{repo} "
            f"({type(error).__name__}). Fetch it yourself and pass it as --checkpoint FILE."
        ) from error


def fingerprint(path: Path) -> str:
    """SHA-256 of the file."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint file at {path}.")
    status = path.stat()
    return _sha256(path, status.st_size, status.st_ctime_ns)


@cache
def _sha256(path: Path, size: int, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Inert:
    """Stands in for every class or function that a checkpoint names, so that none of them runs."""

    def __init__(self, *args: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """A state dict, out of the wrappers that training scripts save it in."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # Training scripts save their arguments and NumPy scalars beside the weights.
        foreign = get_unsafe_globals_in_checkpoint(path) if is_zipfile(path) else []
        with safe_globals([(_Inert, name) for name in foreign]):
            state = torch.load(path, map_location="cpu", weights_only=True)
        for wrapper in ("state_dict", "model_state_dict", "model", "module"):
            state = state.get(wrapper, state)
        return {name.removeprefix("module."): value.detach() for name, value in state.items()}
    except Exception as error:
        raise UserError(
            f"{path} is not a readable file of weights ({type(error).__name__}). "
            "Save the model's state_dict() alone, as .safetensors or .pth."
        ) from error


def from_beit_pretraining(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """BEiT's pre-training-only weights in the layout of its fine-tuned ones; others unchanged.

    Each block gets a copy of the shared position bias, the token head and its LayerNorm go, and
    the LayerNorm after pooling starts afresh.
    """
    shared = state.get("rel_pos_bias.relative_position_bias_table")
    if shared is None:
        return state
    dropped = ("rel_pos_bias.", "mask_token", "lm_head.", "norm.", "cls_pt_")
    kept = {name: value for name, value in state.items() if not name.startswith(dropped)}
    for block in [name.removesuffix("qkv.weight") for name in kept if name.endswith("qkv.weight")]:
        kept[f"{block}relative_position_bias_table"] = shared.clone()
    width = state["cls_token"].shape[-1]
    return kept | {"fc_norm.weight": torch.ones(width), "fc_norm.bias": torch.zeros(width)}
