"""How many defects of each kind a detector catches and, given masks, how well it places them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ood_models.data.imageset import ImageSet
from ood_models.data.sources.masks import read_masks
from ood_models.evaluation.calibration import Calibration
from ood_models.evaluation.fitting import Fitting
from ood_models.evaluation.metrics import auroc
from ood_models.evaluation.patch_fitting import PatchFitting
from ood_models.evaluation.pixels import PixelMetrics
from ood_models.features.references import FeatureSet
from ood_models.patches.heatmap import Heatmap

SAME_SHAPE = 0.02  # A mask may have another size than its image, but not another aspect ratio.


@dataclass(frozen=True, eq=False)
class Judged:
    """Test images with their (N,) scores and decisions, and a heatmap each or none at all."""

    images: ImageSet
    scores: np.ndarray
    flagged: np.ndarray
    heatmaps: list[Heatmap]

    @classmethod
    def of(cls, fitting: Fitting, test: FeatureSet) -> Self:
        """The readable images of `test`."""
        found, calibration = test.load(), Calibration.load(fitting.calibrate())
        decided = calibration.decide(fitting.scores_of(test), found.features, fitting.tpr)
        heatmaps = fitting.heatmaps(test) if isinstance(fitting, PatchFitting) else []
        return cls(found.images, decided["score"], decided["is_ood"], heatmaps)

    def take(self, rows: np.ndarray) -> "Judged":
        """The images at these ascending indices."""
        heatmaps = [self.heatmaps[row] for row in rows] if self.heatmaps else []
        return Judged(self.images.take(rows), self.scores[rows], self.flagged[rows], heatmaps)


def by_kind(defects: Judged, normal_scores: np.ndarray) -> list[dict[str, Any]]:
    """For each class of `defects`: its name, size, share caught and AUROC."""
    scores, flagged = map(defects.images.group, (defects.scores, defects.flagged))
    return [
        {
            "name": name,
            "images": len(own),
            "caught": float(flagged[name].mean()),
            "auroc": auroc(normal_scores, own),
        }
        for name, own in scores.items()
    ]


def by_pixel(defects: Judged, normal: list[Judged]) -> dict[str, float]:
    """Pixel AUROC and AUPRO over the `masked` defects and all normal images, or else nothing."""
    metrics, masked = PixelMetrics(), 0
    for heatmap, mask in zip(defects.heatmaps, read_masks(defects.images), strict=False):
        if mask is not None and np.ptp(np.log(np.divide(mask.shape, heatmap.shape))) < SAME_SHAPE:
            metrics.add(heatmap.pixels(mask.shape), mask)
            masked += 1
    for heatmap in (each for part in normal if masked for each in part.heatmaps):
        metrics.add(heatmap.pixels(), np.zeros(heatmap.shape, bool))
    return (figures := metrics.figures()) and figures | {"masked": masked}
