"""How far likeness to known bad images may raise a score, and whether that helps."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ood_models.evaluation.calibration import conformal_rank
from ood_models.evaluation.metrics import median_and_spread

FEWEST_BAD, MOST_BAD = 2, 100
ABOVE_MEDIAN, ABOVE_HIGHEST = 4, 1  # in robust deviations of normal images' likeness


@dataclass(frozen=True)
class Lift:
    """scale·likeness + offset, in a score's units, and what it does for the bad images.

    It reaches the threshold only well beyond every normal image that is not flagged already. So the
    threshold stays where it was, and whatever was caught is still caught.
    """

    scale: float
    offset: float
    images: int
    caught_before: int
    caught_after: int  # each by the other bad images
    helps: bool

    @classmethod
    def of(cls, normal: np.ndarray, bad: np.ndarray, tpr: float) -> Self:
        """From the (2, N) scores and likenesses of held-out normal images, and of the bad ones.

        A bad image's likeness is to the others. The lift helps if that raises and flags any.
        """
        scores, likeness = normal
        threshold = np.sort(scores)[: conformal_rank(len(scores), tpr)][-1]
        (_, median), (unit, spread) = median_and_spread(normal)
        highest = likeness[scores <= threshold].max()
        bar = max(median + ABOVE_MEDIAN * spread, highest + ABOVE_HIGHEST * spread)
        scale = unit / spread
        offset = float(threshold - scale * bar)
        before, after = bad[0], np.maximum(bad[0], scale * bad[1] + offset)
        caught = (int(np.sum(each > threshold)) for each in (before, after))
        helps = bool(np.any(after > np.maximum(before, threshold)))
        return cls(scale, offset, len(before), next(caught), next(caught), helps)

    def note(self, part: str) -> str:
        """A sentence for the user, about the score of this `part` of an image."""
        return (
            f"Of {self.images} known bad images, {part} show {self.caught_before} unaided, and "
            f"{self.caught_after} when each is matched with the others. "
            + ("That match is used." if self.helps else "It raises no score, so it is not used.")
        )
