"""A fitted patch detector with its view: from images to heatmaps and joined scores."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from safetensors.torch import load, save

from ood_models.data.decoding.decode import UnreadableImage
from ood_models.data.imageset import Encoded
from ood_models.errors import unknown_name
from ood_models.evaluation.metrics import median_and_spread
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.patches.bank import PatchBank
from ood_models.patches.base import PatchDetector
from ood_models.patches.gaussians import PatchGaussians
from ood_models.patches.grids import Grid, GridEncoder
from ood_models.patches.heatmap import Heatmap
from ood_models.patches.view import View
from ood_models.settings.specs import read_options
from ood_models.storage.artifact import Artifact, json_bytes

PATCH_DETECTORS: dict[str, type[PatchDetector]] = {"bank": PatchBank, "gaussians": PatchGaussians}
ABOUT, STATE = "patches.json", "state.safetensors"


def make_patch_detector(spec: str) -> PatchDetector:
    """An unfitted patch detector from its name, then any `:option=value,…`."""
    name, _, options = spec.partition(":")
    if name not in PATCH_DETECTORS:
        raise unknown_name("patch detector", name, ["auto", "none", *PATCH_DETECTORS])
    return PATCH_DETECTORS[name](**read_options(spec, options, PATCH_DETECTORS[name]))


@dataclass(frozen=True)
class Join:
    """One score from the whole image's and the patches': the larger of the two, once standardised.

    `centres` and `spreads` describe normal images' two scores. The patches count `weight` times as
    much as the whole image.
    """

    centres: Sequence[float] = (0, 0)
    spreads: Sequence[float] = (1, 1)
    weight: float = 1

    @classmethod
    def of(cls, whole: np.ndarray, patches: np.ndarray, weight: float) -> Self:
        """From the (N,) scores of held-out normal images."""
        return cls(*median_and_spread(np.stack([whole, patches])), weight)

    def __call__(self, whole: np.ndarray, patches: np.ndarray) -> np.ndarray:
        """(N,) joined scores. Where `patches` is NaN, the whole image's score stands alone."""
        first, second = ((np.stack([whole, patches], 1) - self.centres) / self.spreads).T
        return np.fmax(lessened(first, 1 / self.weight), lessened(second, self.weight))


def lessened(scores: Any, weight: float) -> Any:
    """For a weight below 1, standard scores drawn towards −3, so that only the highest count."""
    return (scores + 3) * min(weight, 1) - 3


@dataclass(frozen=True, eq=False)
class Inspector:
    """Makes each image's heatmap. `unit` is the patch score that becomes 1 there."""

    spec: str
    detector: PatchDetector
    view: View
    unit: float
    join: Join

    def encoder(self, network: Network, runtime: Runtime) -> GridEncoder:
        """The encoder that `heatmaps` takes. The detector moves to its device."""
        self.detector.to(runtime.device)
        return GridEncoder(network, runtime, self.view, self.detector.readout)

    def heatmaps(
        self, encoder: GridEncoder, images: Iterable[Encoded]
    ) -> Generator[Heatmap | UnreadableImage, None, None]:
        """For each image in order, its heatmap or why it has none."""

        def heatmap(grid: Grid) -> Heatmap:
            scores = self.detector.score(self.detector.project(grid.values))
            return Heatmap(self.view.faded(scores) / self.unit, grid.frame, grid.shape)

        return encoder.map(heatmap, images)

    def scores(self, whole: np.ndarray, heatmaps: Iterable[Heatmap]) -> np.ndarray:
        """(N,) scores from each image's own, `whole`, and its heatmap."""
        return self.join(whole, np.array([each.score for each in heatmaps]))

    def __str__(self) -> str:
        return (
            f"Patches are scored too ({self.spec}), at {self.view}; they weigh "
            f"{self.join.weight:.2g} times as much as the whole image."
        )

    def files(self) -> dict[str, bytes]:
        """What `load` reads from an artifact."""
        about = {k: v for k, v in vars(self).items() if k != "detector"}
        state = {name: each.cpu().contiguous() for name, each in self.detector.state.items()}
        return {ABOUT: json_bytes(about | {"options": self.detector}), STATE: save(state)}

    @classmethod
    def load(cls, artifact: Artifact) -> Self:
        about = artifact.read_json(ABOUT)
        detector = replace(make_patch_detector(about["spec"]), **about["options"])
        detector.state = load(artifact.read(STATE))
        view, join = View(**about["view"]), Join(**about["join"])
        return cls(about["spec"], detector, view, about["unit"], join)
