"""What a saved detector keeps of its normal images, to be updated and to notice drift."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from safetensors.numpy import load, save

from ood_models.data.imageset import ImageSet
from ood_models.storage.artifact import Artifact, json_bytes

ABOUT, ARRAYS = "images.json", "arrays.safetensors"


@dataclass(frozen=True, eq=False)
class NormalImages:
    """A row for each image, with its (d,) embedding and none of its pixels."""

    embeddings: np.ndarray
    classes: np.ndarray  # by name
    digests: np.ndarray
    groups: np.ndarray
    files: np.ndarray  # where it was, with `rows` in Parquet
    rows: np.ndarray
    generations: np.ndarray  # 0 from the fit, 1 from the first update, and so on
    patch_scores: np.ndarray  # each as if it were unseen, or NaN
    seed: int
    trim: bool

    @classmethod
    def of(cls, images: ImageSet, embeddings: np.ndarray, seed: int, trim: bool) -> Self:
        """For readable images, in generation 0 and without patch scores."""
        classes = np.array(images.classes, object)[images.labels]
        files, count = np.array([file for file, _ in images.places], object), len(images)
        named = classes, images.digests, images.groups, files, images.rows
        return cls(embeddings, *named, np.zeros(count, int), np.full(count, np.nan), seed, trim)

    def __len__(self) -> int:
        return len(self.digests)

    @property
    def _columns(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray)}

    def take(self, rows: np.ndarray) -> Self:
        """The images at these indices or this mask."""
        return replace(self, **{name: each[rows] for name, each in self._columns.items()})

    def __add__(self, other: Self) -> Self:
        joined: dict[str, Any] = {
            name: np.concatenate([each, getattr(other, name)])
            for name, each in self._columns.items()
        }
        return replace(self, **joined)

    def distinct(self) -> np.ndarray:
        """The ascending row numbers of each group's first image."""
        return np.sort(np.unique(self.groups, return_index=True)[1])

    def save(self, artifact: Artifact) -> None:
        text = {k: v.tolist() for k, v in self._columns.items() if v.dtype.kind in "OU"}
        numbers = {k: np.ascontiguousarray(v) for k, v in self._columns.items() if k not in text}
        about = {"text": text, "seed": self.seed, "trim": self.trim}
        artifact.write({ABOUT: json_bytes(about), ARRAYS: save(numbers)})

    @classmethod
    def load(cls, artifact: Artifact) -> Self:
        about = artifact.read_json(ABOUT)
        text = {name: np.array(each, object) for name, each in about.pop("text").items()}
        return cls(**about | text | load(artifact.read(ARRAYS)))
