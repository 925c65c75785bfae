"""Pinned, checksummed and atomic downloads."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pooch

from ood_models.errors import UserError
from ood_models.progress import Advance, Progress, silent


@dataclass(frozen=True)
class Download:
    url: str
    name: str
    checksum: str  # "sha256:…" or "md5:…"

    def fetch(self, folder: Path, progress: Progress = silent) -> Path:
        """The verified file in `folder`. One placed there by hand is used as it is."""
        try:
            with ExitStack() as stack:
                bar = _Bar(stack, progress, f"Downloading {self.name}")
                downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=1 << 18, timeout=60)
                pooch.retrieve(self.url, self.checksum, self.name, folder, downloader=downloader)
        except (OSError, ValueError) as error:
            reason = "what arrived has the wrong checksum" if type(error) is ValueError else error
            raise UserError(
                f"Could not download {self.url}: {reason}.\n"
                f"Fetch it yourself ({self.checksum}) and save it as {folder / self.name}"
            ) from error
        return folder / self.name

    def unpack(self, inside: str, folder: Path, progress: Progress = silent) -> Path:
        """The archive's folder `inside`. It appears whole or not at all."""
        unpacked = folder / "unpacked"
        if not unpacked.is_dir():
            archive = self.fetch(folder, progress)
            safely: dict[str, Any] = {} if archive.suffix == ".zip" else {"filter": "data"}
            with (
                TemporaryDirectory(prefix=".", dir=folder) as partial,
                progress(f"Unpacking {self.name}", None),
            ):
                shutil.unpack_archive(archive, Path(partial, "all"), **safely)
                if not unpacked.is_dir():  # Another command may have been quicker.
                    Path(partial, "all").rename(unpacked)
        return unpacked / inside


class _Bar:
    """Our progress reporting, in the shape that pooch drives."""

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
        """The stack closes the report."""
