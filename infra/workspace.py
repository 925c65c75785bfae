"""Where things are kept: MOOD_HOME, and the artifact store that MOOD_STORAGE may move."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from filelock import BaseFileLock, FileLock

from ood_models.errors import UserError


def home() -> Path:
    return Path(os.environ.get("MOOD_HOME") or "~/.mood").expanduser().absolute()


def folder(name: str) -> Path:
    path = home() / name
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create {path}: {error.strerror}. Set MOOD_HOME to a folder you can write to."
        ) from error
    return path


def storage() -> str:
    place = os.environ.get("MOOD_STORAGE") or str(home() / "store")
    if "://" not in place:
        return str(Path(place).expanduser().absolute())
    if urlsplit(place).password:
        raise UserError(
            "MOOD_STORAGE is recorded with every run, so it must not hold credentials. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
        )
    return place


def lock(name: str) -> BaseFileLock:
    """Excludes other threads and processes that use this workspace."""
    return FileLock(folder("locks") / f"{name.replace('/', '-')}.lock")


def public(uri: str) -> str:
    """An address without its credentials, fit for a log."""
    return re.sub(r"(?<=://)[^/]+@", "", uri).partition("?")[0]


def child_environment() -> dict[str, str]:
    """Ours, with every place made absolute for a process that has another home or directory."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    models = Path(os.environ.get("HF_HOME") or cache / "huggingface").expanduser().absolute()
    return {
        **os.environ,
        "MOOD_HOME": str(home()),
        "MOOD_STORAGE": storage(),
        "HF_HOME": str(models),
    }
