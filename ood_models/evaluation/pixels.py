"""How well maps find the pixels that masks mark: pixel AUROC and AUPRO."""

import numpy as np
from scipy import ndimage

LEVELS = 1 << 16
LARGEST_FPR = 0.3


class PixelMetrics:
    """Takes one map at a time. Scores are counted as float16, so memory is fixed."""

    def __init__(self) -> None:
        # For each score: normal pixels, defective pixels, and shares of their defects' areas.
        self.counts = np.zeros((3, LEVELS))

    def add(self, scores: np.ndarray, mask: np.ndarray) -> None:
        """Count an image's (H, W) scores. The boolean `mask` is true on its defects."""
        largest = np.finfo(np.float16).max
        bits = (scores.clip(-largest, largest).astype(np.float16) + np.float16(0)).view(np.uint16)
        levels = np.where(bits >> 15, ~bits, bits | np.uint16(1 << 15))  # ordered as the scores
        regions = ndimage.label(mask, np.ones((3, 3)))[0][mask]
        self.counts[0] += np.bincount(levels[~mask], minlength=LEVELS)
        self.counts[1] += np.bincount(levels[mask], minlength=LEVELS)
        self.counts[2] += np.bincount(levels[mask], 1 / np.bincount(regions)[regions], LEVELS)

    def figures(self) -> dict[str, float]:
        """`pixel_auroc` and `aupro`, or nothing if the masks mark no pixel or every one.

        AUPRO is the mean share of each 8-connected defect that is found, averaged over the false
        positive rates from 0 to 0.3 (Bergmann et al. 2021).
        """
        if not self.counts.sum(axis=1).all():
            return {}
        found = np.pad(self.counts[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
        fpr, tpr, overlap = found / found[:, -1:]
        end = int(np.searchsorted(fpr, LARGEST_FPR))
        last = np.interp(LARGEST_FPR, fpr[end - 1 : end + 1], overlap[end - 1 : end + 1])
        area = np.trapezoid([*overlap[:end], last], [*fpr[:end], LARGEST_FPR])
        return {"pixel_auroc": float(np.trapezoid(tpr, fpr)), "aupro": float(area / LARGEST_FPR)}
