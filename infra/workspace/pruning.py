"""What takes space in the store, and removing the part that can be computed again."""

import re
import time

from pyarrow import fs

from mood.infra import workspace
from mood.infra.tracking import liveness
from ood_models.errors import UserError
from ood_models.storage.artifact import Artifact

CACHED = {
    "features": "embeddings",
    "scores": "each detector's scores; runs keep their own copy",
    "maps": "test images' heatmaps",
    "classes": "predictions and diagnostics",
    "figures": "reports' figures; runs keep their own copy",
    "packs": "copies of images, for workers",
    "weights": "copies of released weights, for workers",
    "calls": "messages to and from Ray",
}
KEPT = {
    "runs": "results and reports",
    "networks": "trained networks",
    "tokenizers": "trained tokenizers",
    "training": "checkpoints of unfinished training",
    "detectors": "fitted detectors, for `mood export`",
    "patches": "their patch detectors",
    "calibrations": "their calibration scores",
    "images": "lists of images",
}


def _files(artifact: Artifact) -> list[fs.FileInfo]:
    filesystem, path = artifact.filesystem_and_path()
    found = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    return [info for info in found if info.is_file]


def sizes() -> dict[str, int]:
    """The bytes that each kind of artifact in CACHED and KEPT takes in the store."""
    store = workspace.storage()
    return {kind: sum(f.size for f in _files(Artifact(store, kind))) for kind in CACHED | KEPT}


def prune(older_than_days: float = 0) -> int:
    """Delete cached artifacts unchanged for `older_than_days`, and return the bytes freed."""
    if any(liveness.runs().values()):
        raise UserError("A run is using this storage. Prune once it has finished.")
    freed, cutoff = 0, time.time() - 86400 * older_than_days
    for kind in CACHED:
        for artifact in Artifact(workspace.storage(), kind).children():
            # The storage may be a folder in which the user keeps other things too.
            if not re.fullmatch(rf"{kind}/([0-9a-f]{{24}}|[0-9a-f]{{32}})", artifact.key):
                continue
            files = _files(artifact)
            if all(info.mtime.timestamp() <= cutoff for info in files):
                artifact.delete()
                freed += sum(info.size for info in files)
    return freed
