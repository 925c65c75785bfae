"""Packs: encoded images copied into the store, where any machine has random access to them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from safetensors.numpy import save

from ood_models.data.decoding.decode import png
from ood_models.data.imageset import PACK_FILE, Encoded, ImageSet, digest
from ood_models.storage.artifact import Artifact, make_key

PACK_BYTES = 64 << 20
NOISE_IMAGES = 500


def pack(images: ImageSet, store: str) -> ImageSet:
    """Copy the images into packs in `store`, unless already there, and return the copied set."""
    if images.store == store:
        return images
    copied = pack_encoded(images.verified(), store)
    return replace(
        copied,
        ids=images.ids,
        labels=images.labels,
        classes=images.classes,
        known_groups=images.known_groups,
        notes=images.notes,
    )


def concatenate(sets: Sequence[ImageSet]) -> ImageSet:
    """One set of all the images, whose classes match by name. If any is packed, all are."""
    if store := next((each.store for each in sets if each.store), None):
        sets = [pack(each, store) for each in sets]
    classes = tuple(dict.fromkeys(name for each in sets for name in each.classes))
    starts = np.cumsum([0, *(len(each.files) for each in sets)])
    parts = [
        replace(each.relabelled(classes), sources=each.sources + start, known_groups=each.groups)
        for each, start in zip(sets, starts, strict=False)
    ]
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(each, name) for each in parts])
        for name in ("ids", "labels", "sources", "rows", "known_groups", *["sizes"] * bool(store))
    }
    return ImageSet(
        **arrays,
        classes=classes,
        files=tuple(file for each in sets for file in each.files),
        known_digests=np.concatenate([each.digests for each in sets]),
        store=store,
        notes=tuple(dict.fromkeys(note for each in sets for note in each.notes)),
    )


def noise_like(images: ImageSet, largest_side: int, store: str) -> ImageSet:
    """Gaussian noise images, from N(0.5, 1) clipped to 0..1, packed into `store`.

    They are OOD data for choosing settings that no test set supplies. Their side is that of
    `images`, up to `largest_side`, so that they are resized as those are.
    """
    random, side = np.random.default_rng(0), images.longest_side(largest_side)
    draws = (random.normal(127.5, 255, (side, side, 3)) for _ in range(NOISE_IMAGES))
    return pack_encoded((png(pixels.clip(0, 255).astype("u1")) for pixels in draws), store)


def pack_encoded(encoded: Iterable[Encoded], store: str) -> ImageSet:
    """Write images to `store` in packs of about `PACK_BYTES`, as one class with digests as ids."""
    keys: list[str] = []
    digests: list[str] = []
    sizes: list[int] = []
    places: list[tuple[int, int]] = []
    held: list[bytes] = []

    def flush() -> None:
        """Write the buffered images as one pack, and record where each starts."""
        content = b"".join(held)
        file = save({"bytes": np.frombuffer(content, np.uint8)})
        artifact = Artifact(store, f"packs/{make_key(digests[-len(held) :])}")
        if not artifact.exists():
            artifact.write({PACK_FILE: file})
        starts = np.cumsum([len(file) - len(content), *map(len, held)])[:-1]
        places.extend((len(keys), start) for start in starts.tolist())
        keys.append(artifact.key)
        held.clear()

    room = PACK_BYTES
    for image in encoded:
        held.append(image if isinstance(image, bytes) else str(image).encode())
        sizes.append(len(held[-1]) if isinstance(image, bytes) else -len(held[-1]))
        digests.append(digest(image))
        if (room := room - len(held[-1])) <= 0:
            flush()
            room = PACK_BYTES
    if held:
        flush()
    sources, rows = np.array(places, dtype=int).reshape(-1, 2).T
    names = np.array(digests, dtype=object)
    labels, lengths = np.zeros(len(names), int), np.array(sizes, dtype=int)
    return ImageSet(names, labels, ("",), tuple(keys), sources, rows, names, store, lengths)
