"""What every plan holds, and what making one takes."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Generic, TypeVar

from ood_models.data.datasets import Source
from ood_models.data.imageset import ImageSet
from ood_models.features.references import ID, ImageLists
from ood_models.inference.runtime import Hardware
from ood_models.networks.network import Network
from ood_models.progress import Progress, silent
from ood_models.settings import Options
from ood_models.settings.recipes import Recipe
from ood_models.storage.artifact import Artifact

S = TypeVar("S", bound=Options, covariant=True)


@dataclass(frozen=True)
class Environment:
    """Where a job is planned."""

    hardware: Hardware
    store: str
    find: Callable[[str], Source] = Source.at  # from a dataset's name to its files
    progress: Progress = silent

    def lists(
        self, train: ImageSet, held_out: ImageSet | None = None, /, **tests: ImageSet
    ) -> ImageLists:
        """Save the lists in the store, which reads each image once for its digest."""
        count = len(train) + sum(map(len, tests.values()))
        with self.progress(f"Reading {count:,} images", None):
            return ImageLists(
                train.save(self.store),
                None if held_out is None else held_out.save(self.store),
                {name: each.save(self.store) for name, each in tests.items()},
            )


@dataclass(frozen=True, kw_only=True)
class Plan(Generic[S]):
    """A job that has been checked against its data. It holds references, never images."""

    settings: S
    dataset: str
    hardware: Hardware
    network: Network  # what the job starts from, under its first seed
    images: ImageLists  # likewise
    purpose: str = "training"  # of `images.train`
    workers: int = 1  # for training one network
    own: dict[tuple[str, int], Network] = field(default_factory=dict)  # by comparator and seed
    facts: dict[str, Any] = field(default_factory=dict)  # for the run's provenance
    notes: list[str] = field(default_factory=list)  # for the user, beside the results

    @property
    def chosen(self) -> dict[str, Any]:
        """The values that planning gave to settings which were left open."""
        return {}

    def inputs(self) -> Iterator[tuple[str, str, Artifact]]:
        """Each list of images, after its name and what it is used for."""
        images, name = self.images, self.dataset or "normal"
        yield name, self.purpose, images.train
        if images.held_out:
            yield f"{name} held out", "calibration", images.held_out
        for title, each in images.tests.items():
            yield f"{name} test" if title == ID else title, "evaluation", each


def recipe_values(recipes: Mapping[str, Recipe]) -> dict[str, Any]:
    """The values of one recipe by their names, or of several as `RECIPE.name`."""
    if len(recipes) == 1:
        return next(iter(recipes.values())).values()
    names = (re.sub(r"\W+", "-", PurePath(spec).name) for spec in recipes)
    pairs = zip(names, recipes.values(), strict=True)
    return {f"{name}.{key}": value for name, each in pairs for key, value in each.values().items()}


def image_facts(**sets: ImageSet) -> dict[str, Any]:
    """Each named set's size and fingerprint."""
    counts = {f"{name}_images": len(images) for name, images in sets.items()}
    return counts | {f"{name}_fingerprint": images.fingerprint for name, images in sets.items()}
