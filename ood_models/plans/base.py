"""What every plan holds, and what making one takes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ood_models.data.datasets import Source
from ood_models.data.imageset import ImageSet
from ood_models.features.references import ImageLists
from ood_models.inference.runtime import Hardware
from ood_models.networks.network import Network
from ood_models.progress import Progress, silent
from ood_models.settings import Options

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
    workers: int = 1  # for training one network
    own: dict[tuple[str, int], Network] = field(default_factory=dict)  # by comparator and seed
    facts: dict[str, Any] = field(default_factory=dict)  # for the run's provenance
    notes: list[str] = field(default_factory=list)  # for the user, beside the results


def image_facts(**sets: ImageSet) -> dict[str, Any]:
    """Each named set's size and fingerprint."""
    counts = {f"{name}_images": len(images) for name, images in sets.items()}
    return counts | {f"{name}_fingerprint": images.fingerprint for name, images in sets.items()}
