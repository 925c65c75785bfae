"""Finding weight files, and telling which weights they hold."""

import hashlib
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from ood_models.errors import UserError
from ood_models.networks.checkpoints import read_weights
from ood_models.progress import Progress

WEIGHTS = "model.safetensors"

# The fingerprints of the releases on which int8 and dct enlargement were validated.
DINOV2_S = "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081"
DINOV2_B = "55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b"
RELEASE_BY_TENSOR_HASH = {
    "18cfb10b1339c2f8c7596a7f": DINOV2_S,
    "f219155a52bed510cd38b47f": DINOV2_B,
}
RELEASE_TENSOR_COUNT = 174


def hub_file(repo: str, name: str, progress: Progress) -> Path:
    """The local path of a Hugging Face file, downloaded (with retries) only if it is not cached."""
    if cached := cached_hub_file(repo, name):
        return cached
    try:
        with progress(f"Downloading {repo}", None):
            return Path(hf_hub_download(repo, name))
    except Exception as error:  # The hub client has no one base class for its failures.
        raise UserError(
            f"Could not download {name} from https://huggingface.co/{repo} "
            f"({type(error).__name__}). Fetch it yourself and pass it as --checkpoint FILE."
        ) from error


def cached_hub_file(repo: str, name: str) -> Path | None:
    """The file's path in the local Hugging Face cache, or None. Makes no connection."""
    cached = try_to_load_from_cache(repo, name)
    return Path(cached) if isinstance(cached, str) else None


def file_checksum(path: Path) -> str:
    """SHA-256 of the file."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint file at {path}.")
    status = path.stat()
    return _sha256(path, status.st_size, status.st_ctime_ns)


@cache
def _sha256(path: Path, size: int, changed: int) -> str:
    """The file's SHA-256. `size` and `changed` only key the cache, so an edited file is reread."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(path: Path, averaged: bool = False) -> str:
    """The file's checksum or, if it holds a known release saved another way, that release's."""
    own = file_checksum(path)
    return own if own in (DINOV2_S, DINOV2_B) else _matching_release(path, own, averaged) or own


@cache
def _matching_release(path: Path, checksum: str, averaged: bool) -> str | None:
    """The fingerprint of the known release with the same tensors as this file, or None.

    `checksum` only keys the cache.
    """
    state = read_weights(path, ["cls_token"], averaged).state
    state.pop("mask_token", None)
    if len(state) != RELEASE_TENSOR_COUNT:
        return None
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(state[name].to(torch.float32).contiguous().numpy().data)
    return RELEASE_BY_TENSOR_HASH.get(digest.hexdigest()[:24])
