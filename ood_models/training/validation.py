"""How a search judges a network: the AUROC of held-out ID images against validation OOD ones."""

import math
from dataclasses import dataclass, replace

from torch import distributed

from ood_models.data.imageset import ImageSet
from ood_models.detectors import make_detector
from ood_models.evaluation import fitting
from ood_models.evaluation.metrics import auroc
from ood_models.features import extraction
from ood_models.features.extraction import extract, read_features
from ood_models.networks.network import Network
from ood_models.settings.specs import code_version
from ood_models.storage.artifact import Artifact, MissingArtifact, json_bytes, make_key
from ood_models.training.job import Job
from ood_models.training.loop import train


def rungs(job: Job) -> list[Job]:
    """The job paused after about a quarter and a half of its epochs, then whole."""
    epochs = job.recipe.epochs
    first = math.ceil(epochs / 4)
    stops = [stop for stop in (first, 2 * first) if stop < epochs]
    return [replace(job, stop_after=stop) for stop in (*stops, epochs)]


@dataclass(frozen=True)
class Validation:
    detector: str
    fit: Artifact
    ood: Artifact

    def found(self, job: Job) -> float | None:
        try:
            return self._place(job).read_json("auroc.json")
        except MissingArtifact:
            return None

    def train_and_measure(self, job: Job) -> None:
        """For each of the job's workers to run."""
        train(job)
        if job.workers > 1 and distributed.get_rank():
            return
        network, store = Network.load(job.result), job.train.store
        sets = [ImageSet.load(each) for each in (self.fit, job.held_out, self.ood)]
        extract(sets, network, job.runtime, store)
        fit, *tests = (read_features(s, [network], job.runtime, store).features for s in sets)
        detector = make_detector(self.detector).fit(fit)
        self._place(job).write({"auroc.json": json_bytes(auroc(*map(detector.score, tests)))})

    def _place(self, job: Job) -> Artifact:
        key = make_key(
            job.result.key, self, code_version(self.detector), extraction.VERSION, fitting.VERSION
        )
        return Artifact(job.train.store, f"validations/{key}")
