"""Finding and reading weight files. Nothing here ever unpickles code."""

import hashlib
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file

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


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """A state dict, out of the wrappers that training scripts save it in."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
        for wrapper in ("state_dict", "model", "module"):
            state = state.get(wrapper, state)
        return {name.removeprefix("module."): tensor for name, tensor in state.items()}
    except Exception as error:
        raise UserError(
            f"{path} is not a readable file of weights ({type(error).__name__}). "
            "Save the model's state_dict() alone, as .safetensors or .pth."
        ) from error
