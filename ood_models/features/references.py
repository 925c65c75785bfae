"""Small references to lists of images and their cached features, for passing between tasks."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Self

from ood_models.data.decoding.depth import PixelRange
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import noise_like
from ood_models.detectors import make_detector
from ood_models.features.cache import Extracted
from ood_models.features.embeddings import POOLED
from ood_models.features.extraction import feature_cache, read_features
from ood_models.features.readouts import make_readout
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.storage.artifact import Artifact, make_key

ID = "id"  # the name of the in-distribution test set
BAD = "bad"  # and of a fit's known bad images
_loading = threading.Lock()


@dataclass(frozen=True)
class ImageLists:
    """A job's stored lists of images. Without `held_out`, each detector splits `train` itself."""

    train: Artifact
    held_out: Artifact | None = None
    tests: dict[str, Artifact] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """One readout of one list of images, from one network or a pair."""

    images: Artifact
    networks: tuple[Network, ...]
    runtime: Runtime
    readout: str = POOLED

    @cached_property
    def key(self) -> str:
        """Follows from the keys of the list and of the feature caches."""
        store, classes = self.images.store, [each.classes for each in self.networks]
        caches = [feature_cache(store, each, self.runtime, self.readout) for each in self.networks]
        return make_key(self.images.key, [each.root.key for each in caches], classes)

    @property
    def pixel_range(self) -> PixelRange | None:
        return self.networks[0].preprocessing.pixel_range

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, FeatureSet) and self.images == other.images and self.key == other.key
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def load(self) -> Extracted:
        """Read the features. Subflows that start together share one copy."""
        with _loading:
            return _load(self)


@lru_cache(maxsize=16)
def _load(of: FeatureSet) -> Extracted:
    return read_features(
        ImageSet.load(of.images), of.networks, of.runtime, of.images.store, of.readout
    )


@dataclass(frozen=True)
class FeatureSets:
    """The features of each of a job's lists of images."""

    train: FeatureSet
    held_out: FeatureSet | None
    tests: dict[str, FeatureSet]
    noise: FeatureSet | None = None
    extracted: int = 0  # how many images were not yet cached

    @classmethod
    def of(
        cls,
        images: ImageLists,
        networks: tuple[Network, ...],
        runtime: Runtime,
        detectors: Sequence[str],
    ) -> Self:
        """The pooled features, and those of noise images if any of the detectors needs them."""
        train, store = FeatureSet(images.train, networks, runtime), images.train.store
        held_out = replace(train, images=images.held_out) if images.held_out else None
        tests = {name: replace(train, images=each) for name, each in images.tests.items()}
        if not any("noise" in make_detector(spec).needs for spec in detectors):
            return cls(train, held_out, tests)
        noise = noise_like(ImageSet.load(images.train), networks[0].preprocessing.size, store)
        return cls(train, held_out, tests, replace(train, images=noise.save(store)))

    def __iter__(self) -> Iterator[FeatureSet]:
        return filter(None, (self.train, self.held_out, self.noise, *self.tests.values()))

    def for_detector(self, spec: str) -> "FeatureSets":
        """The sets that a detector takes, in the readout that it asks for."""
        detector = make_detector(spec)
        noise = self.noise if "noise" in detector.needs else None
        if detector.readout == POOLED:
            return replace(self, noise=noise)
        networks = self.train.networks[: 1 + ("second" in detector.needs)]

        def read(each: FeatureSet) -> FeatureSet:
            return replace(each, networks=networks, readout=detector.readout)

        # Where nothing is learned from the training images, an experiment spares them the passes.
        spared = self.held_out if ID in self.tests and not detector.learns else None
        tests = {name: read(each) for name, each in self.tests.items()}
        held_out = self.held_out and read(self.held_out)
        return FeatureSets(
            read(spared or self.train), held_out, tests, noise and read(noise), self.extracted
        )

    def passes(
        self, detectors: Sequence[str]
    ) -> Iterator[tuple[Network, tuple[str, ...], list[ImageSet]]]:
        """The runs that extract all that the detectors need: a network, its readouts, and images.

        Readouts of the same images share a run, unless only some of them take gradients.
        """
        wanted = [*self, *(each for spec in detectors for each in self.for_detector(spec))]
        for number, network in enumerate(self.train.networks):
            readouts: dict[tuple[Artifact, bool], set[str]] = {}
            for each in (each for each in wanted if number < len(each.networks)):
                gradients = make_readout(each.readout).gradients
                readouts.setdefault((each.images, gradients), set()).add(each.readout)
            for group in dict.fromkeys(map(frozenset, readouts.values())):
                lists = [
                    ImageSet.load(images) for (images, _), own in readouts.items() if own == group
                ]
                yield network, tuple(sorted(group)), lists
