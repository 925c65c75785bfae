"""Where things are kept: MOOD_HOME, and the artifact store that MOOD_STORAGE may move."""

import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from filelock import BaseFileLock, FileLock

from ood_models.errors import UserError


def home() -> Path:
    """The workspace's root folder: MOOD_HOME, by default ~/.mood."""
    return Path(os.environ.get("MOOD_HOME") or "~/.mood").expanduser().absolute()


def folder(name: str) -> Path:
    """A folder of the workspace, made if it is missing, which other accounts cannot open."""
    path, top = home() / name, home() / name.partition("/")[0]
    try:
        for each in (home(), top, path):
            each.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create {path}: {error.strerror}. Set MOOD_HOME to a folder you can write to."
        ) from error
    # MOOD_HOME itself, and the public datasets, may be folders that the user shares on purpose.
    if top.name != "datasets" and top.stat().st_mode & 0o077:
        with suppress(OSError):  # Some filesystems have no modes.
            top.chmod(0o700)
    return path


def writable() -> bool:
    """Whether files can be written in the workspace's `logs` and `store` folders."""
    try:
        for name in ("logs", "store"):
            with tempfile.TemporaryFile(dir=folder(name), buffering=0) as probe:
                probe.write(b"0")
    except (OSError, UserError, RuntimeError):  # The last, if the account has no home at all.
        return False
    return True


def secret_file() -> Path:
    """The file of the token that the embedded Prefect, MLflow and Ray require; made if missing."""
    file = folder("secret") / "token"
    with lock("secret"):
        if not file.exists() or not file.read_text():
            file.touch(0o600)
            file.write_text(secrets.token_hex(32))
    return file


def secret() -> str:
    """The token in `secret_file`."""
    return secret_file().read_text().strip()


def storage() -> str:
    """The artifact store's absolute path or URL: MOOD_STORAGE, or else the workspace's `store`."""
    place = os.environ.get("MOOD_STORAGE") or str(folder("store"))
    if "://" not in place:
        return str(Path(place).expanduser().absolute())
    if urlsplit(place).password:
        raise UserError(
            "MOOD_STORAGE is recorded with every run, so it must not hold credentials. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
        )
    return place


def lock(name: str) -> BaseFileLock:
    """A named file lock, shared by all threads and processes that use this workspace."""
    return FileLock(folder("locks") / f"{name.replace('/', '-')}.lock")


def without_credentials(uri: str) -> str:
    """The address without its user, password and query, so that it is safe to log."""
    return re.sub(r"(?<=://)[^/]+@", "", uri).partition("?")[0]


def child_environment() -> dict[str, str]:
    """Environment variables for a child process: ours, with MOOD's and the hub's paths absolute.

    The child may have another home or working directory.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    models = Path(os.environ.get("HF_HOME") or cache / "huggingface").expanduser().absolute()
    return {
        **os.environ,
        "MOOD_HOME": str(home()),
        "MOOD_STORAGE": storage(),
        "HF_HOME": str(models),
    }
