"""Writing a file or folder atomically, with one writer at a time."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ood_models.errors import UserError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def folder_path(name: str | Path) -> Path:
    """The full path of a folder to write, which need not exist yet."""
    folder = Path(name).expanduser().resolve()
    if any(each.is_file() for each in (folder, *folder.parents)):
        raise UserError(f"{folder} is a file, or inside one. Name a folder.")
    return folder


@contextmanager
def staging(target: Path, wait: bool = False) -> Iterator[Path]:
    """Lock `target` and yield a working folder beside it, `.NAME.partial`.

    The folder holds whatever an interrupted writer left, and is removed once the block succeeds.
    A second writer is refused, unless it may `wait`.
    """
    work, lock_file = (target.with_name(f".{target.name}.{end}") for end in ("partial", "lock"))
    lock = FileLock(lock_file)
    with explain_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=-1 if wait else 0)
        except Timeout:
            raise UserError(
                f"Another run is writing {target}. Wait for it to end, or name another place."
            ) from None
    try:
        with explain_write_errors(target):
            work.mkdir(exist_ok=True)
        yield work
        shutil.rmtree(work)
    finally:
        with suppress(OSError):
            work.rmdir()  # Only if it is empty.
        with suppress(OSError):
            lock_file.unlink()  # While it is held, or the next writer's might be removed.
        lock.release()


@contextmanager
def new_folder(target: Path, wait: bool = False) -> Iterator[Path]:
    """Yield an empty folder that replaces `target` if the block succeeds, or else is removed."""
    with staging(target, wait) as work, explain_write_errors(target):
        new, old = work / "new", work / "old"

        def roll_back() -> None:
            """Restore `target` if a swap was interrupted, and delete the temporary folders."""
            if old.exists() and not target.exists():  # It stopped between the two renames.
                old.rename(target)
            for each in (new, old):
                shutil.rmtree(each, ignore_errors=True)

        roll_back()
        try:
            new.mkdir()
            yield new
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            roll_back()


@contextmanager
def explain_write_errors(*places: str | Path) -> Iterator[None]:
    """Re-raise full-disk and permission errors with a path, as `write` reports none.

    A full disk stays an `OSError`, naming the fullest of `places`. A permission or read-only error
    becomes a `UserError`.
    """
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise OSError(error.errno, os.strerror(error.errno), fullest_disk(*places)) from error
        if error.errno in (errno.EACCES, errno.EROFS):
            place = error.filename or places[0]
            raise UserError(f"Cannot use {place}: {os.strerror(error.errno)}.") from error
        raise


def fullest_disk(*places: str | Path) -> str:
    """The path whose disk has the least free space; the first in a tie. Paths need not exist."""

    def room(place: str | Path) -> int:
        path = Path(place).absolute()
        return shutil.disk_usage(next(filter(os.path.exists, (path, *path.parents)))).free

    return str(min(places, key=room))
