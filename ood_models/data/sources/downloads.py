"""Pinned, checksummed and atomic downloads."""

import shutil
import tarfile
import time
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pooch

from ood_models.errors import UserError
from ood_models.progress import Advance, Progress, silent
from ood_models.storage.destination import explain_write_errors, staging

RETRY_SECONDS = (1, 4, 15)


@dataclass(frozen=True)
class Download:
    """A file to download: its URL, the name to save it under and its checksum."""

    url: str
    name: str
    checksum: str  # "sha256:…" or "md5:…"

    def fetch(self, folder: Path, progress: Progress = silent) -> Path:
        """Download into `folder` with retries, and return the verified file's path.

        A file already there with the right checksum, such as one placed by hand, is used as it is.
        """
        delays = iter(RETRY_SECONDS)
        while True:
            try:
                return self._fetch_once(folder, progress)
            except (OSError, ValueError) as error:
                if not _is_transient(error) or (delay := next(delays, None)) is None:
                    wrong = type(error) is ValueError
                    reason = "what arrived has the wrong checksum" if wrong else error
                    raise UserError(
                        f"Could not download {self.url}: {reason}.\n"
                        f"Fetch it yourself ({self.checksum}) and save it as {folder / self.name}"
                    ) from error
            with progress(f"Downloading {self.name} failed. Trying again in {delay} s", None):
                time.sleep(delay)

    def _fetch_once(self, folder: Path, progress: Progress) -> Path:
        with ExitStack() as stack:
            bar = _PoochProgress(stack, progress, f"Downloading {self.name}")
            downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=1 << 18, timeout=60)
            pooch.retrieve(self.url, self.checksum, self.name, folder, downloader=downloader)
        return folder / self.name

    def unpack(self, inside: str, folder: Path, progress: Progress = silent) -> Path:
        """Fetch and atomically unpack the archive, once, and return its folder `inside`."""
        unpacked = folder / "unpacked"
        if not unpacked.is_dir():
            archive = self.fetch(folder, progress)
            with (
                progress(f"Unpacking {self.name}", None),
                staging(unpacked, wait=True) as work,
                explain_write_errors(unpacked),
            ):
                if not unpacked.is_dir():  # Another command may have been quicker.
                    shutil.rmtree(partial := work / "all", ignore_errors=True)
                    extract(archive, partial)
                    partial.rename(unpacked)
        return unpacked / inside


def _is_transient(error: Exception) -> bool:
    """Whether a retry may help: a broken connection, a damaged file or a busy server.

    It does not for a missing file or a full disk.
    """
    if (response := getattr(error, "response", None)) is not None:
        return response.status_code >= 500 or response.status_code in (408, 429)
    return not getattr(error, "errno", None)


def extract(archive: Path, folder: Path) -> None:
    """Unpack a zip or tar archive as plain files, and only below `folder`.

    A tar link becomes a copy of the member it names. tarfile's own `filter` is missing before
    Python 3.11.4.
    """
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            zipped.extractall(folder)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            name = Path(member.name.lstrip("/"))
            try:
                source = tar.extractfile(member)  # None for a folder or a device
                outside = ".." in name.parts or bool(name.drive)
            except KeyError:
                outside = True
            if outside:
                raise UserError(f"{archive} is refused: {member.name} points outside it.")
            if source:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with source, (folder / name).open("wb") as file:
                    shutil.copyfileobj(source, file)


class _PoochProgress:
    """Adapts a `Progress` to the tqdm-like interface that pooch calls."""

    total = 0

    def __init__(self, stack: ExitStack, progress: Progress, description: str) -> None:
        self._start = lambda: stack.enter_context(progress(description, self.total or None))
        self._advance: Advance | None = None

    def update(self, size: int) -> None:
        self._advance = self._advance or self._start()
        self._advance(size)

    def reset(self) -> None:
        self._advance = lambda size: None  # pooch replays the total once it has finished.

    def close(self) -> None:
        """Do nothing: the `ExitStack` closes the progress display."""
