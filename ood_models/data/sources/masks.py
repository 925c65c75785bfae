"""Telling segmentation masks from the images that they annotate, and reading them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.data.decoding.decode import IMAGE_SUFFIXES, UnreadableImage, decode, read_file
from ood_models.data.imageset import ImageSet
from ood_models.data.sources.names import IMAGES, MASKS, name_key, words

SAMPLE_SIZE = 5
COLOURS, COVERED = 8, 0.9  # In a mask, this many colours cover this share of the pixels.


def find_masks(root: Path, files: Sequence[Path]) -> set[Path]:
    """The segmentation masks among the image files below `root`.

    A name is not enough, since `mask/` may hold photographs of face masks. It must be confirmed by
    a folder named `ground_truth`, by a matching image, or by the pixels. If every file is named
    like a mask, the user asked for that folder, and none counts as one.
    """
    suspects: dict[Path, list[Path]] = defaultdict(list)
    others = []
    depth, homes = len(root.parts), {}
    for file in files:
        if (folder := file.parent) not in homes:
            above = (*reversed(folder.parents), folder)[depth:]
            homes[folder] = next((each for each in above if mentions_masks(each.name)), None)
        if homes[folder] or mentions_masks(file.stem):
            suspects[homes[folder] or folder].append(file)
        else:
            others.append(file)
    if not (suspects and others):
        return set()

    beside = {(file.parent, name_key(file.stem)) for file in others}
    apart = {
        name for folder, name in beside if any(name_key(p) in IMAGES for p in folder.parts[depth:])
    }
    masks: set[Path] = set()
    others_are_photos = not _look_like_masks(others)
    for home, group in suspects.items():
        if name_key(home.name) == "groundtruth" or (others_are_photos and _look_like_masks(group)):
            masks.update(group)
        elif homes.get(group[0].parent):
            masks.update(file for file in group if _image_key(file) in apart)
        else:
            lossless = (file for file in group if file.suffix.lower() not in (".jpg", ".jpeg"))
            masks.update(file for file in lossless if (home, _image_key(file)) in beside)
    return masks


def read_masks(images: ImageSet) -> Iterator[np.ndarray | None]:
    """Each image's (H, W) boolean mask, or None if it has none that marks a part of it.

    That of `test/crack/1.png` is in `ground_truth/crack/`, named `1_mask`, `1_gt` or `1`.
    """

    @cache
    def listed(folder: Path) -> dict[str, Path]:
        homes = (
            top.parent / "ground_truth" / folder.relative_to(top)
            for top in (folder, *folder.parents[:2])
        )
        files = (file for home in homes if home.is_dir() for file in sorted(home.iterdir()))
        return {f.stem.casefold(): f for f in files if f.suffix.lower() in IMAGE_SUFFIXES}

    for file in (Path(images.files[source]) for source in images.sources):
        names = (file.stem.casefold() + end for end in ("_mask", "_gt", ""))
        mask = None
        if path := next(filter(None, map(listed(file.parent).get, names)), None):
            with suppress(UnreadableImage):
                values = decode(read_file(path), None, (0, 1)).max(axis=2)
                mask = values > (127 if values.max() > 127 else 0)  # Small values number defects.
        yield mask if mask is not None and mask.any() and not mask.all() else None


def mentions_masks(name: str) -> bool:
    """Whether a name has a word such as `mask`, `gt` or `labels`."""
    lowered = name.lower()
    return any(word in lowered for word in MASKS) and any(word in MASKS for word in words(name))


def _image_key(mask: Path) -> str:
    """The `name_key` of the image that a mask would belong to: `001_mask.png` gives `001`."""
    return "".join(word for word in words(mask.stem) if word not in MASKS)


def _look_like_masks(files: Sequence[Path]) -> bool:
    """Whether a sample of the images are all a few flat colours, with black or only greys."""
    any_read = False
    for row in evenly_spaced(len(files), SAMPLE_SIZE):
        with suppress(UnreadableImage):
            pixels = decode(read_file(files[row])).reshape(-1, 3)
            pixels = pixels[evenly_spaced(len(pixels), 4001)]
            colours, counts = np.unique(pixels, axis=0, return_counts=True)
            flat = np.sort(counts)[-COLOURS:].sum() >= COVERED * len(pixels)
            if not flat or (colours[0].any() and np.ptp(colours, axis=1).any()):
                return False
            any_read = True
    return any_read
