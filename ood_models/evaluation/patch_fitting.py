"""A fitting whose detector of whole images is joined by a detector of patches."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ood_models.data.split import fold_numbers, shuffled
from ood_models.evaluation.calibration import Calibration
from ood_models.evaluation.fitting import Fitting
from ood_models.evaluation.lift import Lift
from ood_models.features.neighbours import diversity
from ood_models.features.references import BAD, FeatureSet
from ood_models.inference.runtime import Runtime
from ood_models.patches.base import EVERY_FOLD
from ood_models.patches.grids import GridEncoder
from ood_models.patches.heatmap import Heatmap, heatmaps_bytes, read_heatmaps
from ood_models.patches.inspector import Inspector, Join, make_patch_detector
from ood_models.patches.learning import Learning, readable
from ood_models.patches.view import View
from ood_models.progress import Progress, silent
from ood_models.storage.artifact import Artifact, json_bytes

VERSION = 3  # Raise it when a change to views, patch features or their detectors changes results.
MAPS, TRAINING = "maps.parquet", "training.json"
ALL_MAPPED_BELOW = 1000  # training images
QUIET_SHARE = 0.95  # of normal images, whose heatmaps stay below 1
# The patches' weight falls from the first to the second as `diversity` rises.
DIVERSITIES, WEIGHTS = (0.14, 0.21), (2.5, 1 / 2)


@dataclass(frozen=True)
class PatchPlan:
    """Which patch detector to fit, in what view, and on what it runs."""

    spec: str
    view: View
    runtime: Runtime
    weight: float | None = None  # in the joined score; from the training images if None

    @property
    def facts(self) -> dict[str, object]:
        """What was chosen, as the settings that would choose the same."""
        align = "always" if self.view.window else "never"
        return {"patches": self.spec, "patch_side": self.view.side, "align": align}


@dataclass(frozen=True, kw_only=True)
class PatchFitting(Fitting):
    """Its scores, and so its threshold, are those of `Join`."""

    plan: PatchPlan

    @classmethod
    def upon(cls, fitting: Fitting, plan: PatchPlan) -> Self:
        return cls(**vars(fitting), plan=plan)

    def artifact(self, kind: str, *inputs: object) -> Artifact:
        if kind == "detectors":
            return super().artifact(kind, *inputs)
        plan, network = self.plan, self.features.networks[0]
        how = make_patch_detector(plan.spec), plan.runtime.effective_precision(network)
        bad = self.sets.tests[BAD].key if BAD in self.sets.tests else None
        return super().artifact(kind, *inputs, VERSION, plan.spec, how, plan.view, plan.weight, bad)

    def fit_patches(self, progress: Progress = silent) -> Artifact:
        """Fit the patch detector unless it is stored, and map the images that calibrate."""
        artifact = self.artifact("patches")
        if artifact.exists():
            return artifact
        normal, plan = self.normal_set(), self.plan
        rows, whole = normal.held_out_scores(self.fitted(), self.seed)
        learning, strays, lift = self._learn(rows, progress)
        peaks = [each.cells.max() for each in learning.heatmaps.values()]
        unit = max(float(np.quantile(peaks, QUIET_SHARE)), 1e-3)
        maps = {row: replace(h, cells=h.cells / unit) for row, h in learning.heatmaps.items()}
        inspector = Inspector(plan.spec, learning.fitted[EVERY_FOLD], plan.view, unit, Join())
        calibrating = [maps[row] for row in rows]
        if self.sets.held_out:
            calibrating = self._store_heatmaps(
                inspector, learning.encoder, self.sets.held_out, progress
            )
        patches = np.array([each.score for each in calibrating])
        usual = np.exp(np.interp(diversity(normal.features), DIVERSITIES, np.log(WEIGHTS)))
        join = Join.of(whole, patches, plan.weight or float(usual))
        about = {
            "mapped": list(map(int, maps)),
            "strays": strays.tolist(),
            "lift": lift,
            "calibration": join(whole, patches).tolist(),
        }
        own = {MAPS: heatmaps_bytes(maps.values()), TRAINING: json_bytes(about)}
        artifact.write(replace(inspector, join=join).files() | own)
        return artifact

    def _learn(
        self, calibrating: np.ndarray, progress: Progress
    ) -> tuple[Learning, np.ndarray, Lift | None]:
        """Fit on a sample of the training rows and map the `calibrating` ones.

        Also returns the strays, and what any known bad images do.
        """
        normal, plan, images = self.normal_set(), self.plan, self.training_images()
        detector, labels = make_patch_detector(plan.spec), normal.features.labels
        encoder = GridEncoder(self.features.networks[0], plan.runtime, plan.view, detector.readout)
        groups = normal.groups if len(set(normal.groups)) > 2 else np.arange(len(images))
        learning = Learning(encoder, images, fold_numbers(groups, labels, self.seed), self.seed)
        fit = normal.split(self.fitted(), self.seed).fit
        fit = fit[shuffled(images.digests[fit], 0 * fit, self.seed)]
        # The first image of each group comes before any second one.
        first = np.isin(np.arange(len(fit)), np.unique(groups[fit], return_index=True)[1])
        sample = learning.sample(np.concatenate([fit[first], fit[~first]]))
        mapped = np.arange(len(images)) if len(images) < ALL_MAPPED_BELOW else calibrating
        others = np.setdiff1d(mapped, sample)
        bad = self.sets.tests[BAD].load().images if BAD in self.sets.tests else None
        total = len(sample) + len(others) + len(bad or ())
        with progress("Learning normal patches", total) as advance:
            strays = learning.fit(detector, sample, self.tpr if self.trim else None, advance)
            lift = learning.match(bad, sample, self.tpr, advance) if bad else None
            learning.map(others, advance)
        return learning, strays, lift

    def lifts(self) -> dict[str, Lift]:
        lift = self.fit_patches().read_json(TRAINING)["lift"]
        return super().lifts() | ({"patches": Lift(**lift)} if lift else {})

    def inspector(self) -> Inspector:
        """The fitted patch detector, with all else that makes heatmaps and joined scores."""
        return Inspector.load(self.fit_patches())

    def strays(self) -> np.ndarray:
        rows = self.fit_patches().read_json(TRAINING)["strays"]
        return super().strays() | np.isin(np.arange(len(super().strays())), rows)

    def _calibration(self) -> Calibration:
        scores = np.array(self.fit_patches().read_json(TRAINING)["calibration"])
        return self.normal_set().calibration(self.fitted(), self.seed, scores, self.strays())

    def training_heatmaps(self) -> dict[int, Heatmap]:
        """By row, each from a detector that has not seen it. A large set has only some."""
        artifact = self.fit_patches()
        rows = artifact.read_json(TRAINING)["mapped"]
        return dict(zip(rows, read_heatmaps(artifact.read_table(MAPS)), strict=True))

    def training_patch_scores(self) -> np.ndarray:
        """(N,) the scores of `training_heatmaps`, and NaN for the other images."""
        maps, rows = self.training_heatmaps(), range(len(self.training_images()))
        return np.array([maps[row].score if row in maps else np.nan for row in rows])

    def training_scores(self) -> np.ndarray:
        return self.inspector().join(super().training_scores(), self.training_patch_scores())

    def heatmaps(self, images: FeatureSet, progress: Progress = silent) -> list[Heatmap]:
        """One for each readable image of a set. They are made once, and stored."""
        artifact = self.artifact("maps", images.key)
        if artifact.exists():
            return read_heatmaps(artifact.read_table(MAPS))
        inspector = self.inspector()
        encoder = inspector.encoder(self.features.networks[0], self.plan.runtime)
        return self._store_heatmaps(inspector, encoder, images, progress)

    def _store_heatmaps(
        self, inspector: Inspector, encoder: GridEncoder, of: FeatureSet, progress: Progress
    ) -> list[Heatmap]:
        images = of.load().images
        with progress("Scoring patches", len(images)) as advance:
            maps = list(readable(images, inspector.heatmaps(encoder, images.verified()), advance))
        self.artifact("maps", of.key).write({MAPS: heatmaps_bytes(maps)})
        return maps

    def scores_of(self, images: FeatureSet) -> np.ndarray:
        return self.inspector().scores(super().scores_of(images), self.heatmaps(images))
