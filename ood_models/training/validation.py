"""How a search judges a network: the AUROC of held-out ID images against validation OOD ones."""

import math
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from ood_models.data.imageset import ImageSet
from ood_models.detectors import make_detector
from ood_models.evaluation import fitting
from ood_models.evaluation.metrics import auroc
from ood_models.features import extraction
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.settings.recipes import Recipe
from ood_models.settings.specs import code_version
from ood_models.storage.artifact import Artifact, make_key
from ood_models.training.objectives.base import Objective


def rungs(recipe: Recipe) -> list[int]:
    """The epochs after which a trial is judged: about a quarter of them, half, and all.

    Those before the whole loss has acted are left out.
    """
    epochs, first = recipe.epochs, math.ceil(recipe.epochs / 4)
    waits = recipe.objective.whole_from(recipe.options) * epochs
    return [*(epoch for epoch in (first, 2 * first) if waits < epoch < epochs), epochs]


@dataclass(frozen=True)
class Validation:
    """A detector, the ID images to fit it on, and the OOD images to test it with."""

    detector: str
    fit: Artifact
    ood: Artifact

    @property
    def key(self) -> str:
        """Changes whenever the AUROC of the same network would."""
        versions = code_version(self.detector), extraction.VERSION, fitting.VERSION
        return make_key(self.detector, self.fit.key, self.ood.key, versions)

    def auroc(self, objective: Objective, held_out: ImageSet, runtime: Runtime) -> float:
        """Of the network as it is now, read as it would be once saved."""
        sets = [ImageSet.load(self.fit), held_out, ImageSet.load(self.ood)]
        readout = (detector := make_detector(self.detector)).readout
        with TemporaryDirectory() as store:
            objective.save(place := Artifact(store, "network"), (), {})
            network = Network.load(place)
            extraction.extract(sets, network, runtime, store, readouts=[readout])
            fit, *tests = (
                extraction.read_features(s, [network], runtime, store, readout).features
                for s in sets
            )
        return auroc(*map(detector.fit(fit).score, tests))
