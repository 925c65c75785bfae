"""How well scores separate in-distribution (ID) images from OOD ones. All are fractions."""

import math
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

REPLICATES, REPLICATES_AT_ONCE = 1000, 50


def auroc(normal: np.ndarray, ood: np.ndarray) -> float:
    """AUROC from (N,) ID and (M,) OOD scores: the chance that OOD outscores ID, a tie as half."""
    below, not_above = _ranks(np.sort(normal), ood)
    return float((below + not_above).mean() / (2 * len(normal)))


def aupr_and_fpr95(normal: np.ndarray, ood: np.ndarray) -> dict[str, float]:
    """AUPR and FPR95, each with ID and then with OOD as the positive class.

    `fpr95` keeps 95% of ID and counts the OOD let through, as both papers do. `fpr95_ood` catches
    95% of OOD and counts the ID rejected, as OpenOOD and pytorch-ood do.
    """
    from sklearn.metrics import average_precision_score  # Slow, and scoring never needs it.

    scores = np.concatenate([normal, ood])
    is_ood = np.arange(len(scores)) >= len(normal)
    return {
        "aupr_in": float(average_precision_score(~is_ood, -scores)),
        "aupr_out": float(average_precision_score(is_ood, scores)),
        "fpr95": _fpr95(~is_ood, -scores),
        "fpr95_ood": _fpr95(is_ood, scores),
    }


def bootstrap_auroc(groups: Mapping[str, np.ndarray], normal: str) -> np.ndarray:
    """Bootstrap replicates of the mean AUROC of `groups[normal]` against each other group.

    Each group's images are resampled on their own, seeded by the group's name. Two calls on the
    same images therefore draw the same resamples, and their replicates may be averaged or
    subtracted. A resample is a count for each image, so the scores are sorted only once.
    """
    order = np.argsort(groups[normal])
    others = [name for name in groups if name != normal]
    ranks = [_ranks(groups[normal][order], groups[name]) for name in others]
    draws = [_resample_counts(name, len(groups[name])) for name in (normal, *others)]
    replicates = []
    for normal_counts, *ood_counts in zip(*draws, strict=True):
        share = np.pad(normal_counts[:, order].cumsum(axis=1) / len(order), ((0, 0), (1, 0)))
        pairs = [
            (counts * (share[:, below] + share[:, not_above])).mean(axis=1) / 2
            for counts, (below, not_above) in zip(ood_counts, ranks, strict=True)
        ]
        replicates.append(np.mean(pairs, axis=0))
    return np.concatenate(replicates)


def interval(
    estimate: float, replicates: np.ndarray, down: float, up: float
) -> tuple[float, float]:
    """The 95% percentile interval, widened for the mistakes that the sample happens to lack.

    Resampling cannot draw an image worse than those seen, so with few mistakes it is too narrow.
    One new image could move the estimate `down` or `up`; twice that is added in quadrature.
    """
    low, high = np.quantile(replicates, [0.025, 0.975]).tolist()
    below, above = math.hypot(estimate - low, 2 * down), math.hypot(high - estimate, 2 * up)
    return estimate - below, estimate + above


def proportion_interval(count: int, of: int) -> tuple[float, float]:
    """Wilson's 95% interval for the share `count` / `of`."""
    z = 1.959964
    centre = (count + z**2 / 2) / (of + z**2)
    half = z * math.sqrt(count * (of - count) / of + z**2 / 4) / (of + z**2)
    return max(centre - half, 0), min(centre + half, 1)


def median_and_spread(rows: np.ndarray) -> tuple[list[float], list[float]]:
    """Each row's median, and its standard deviation as the quartiles give it, whatever strays."""
    low, middle, high = np.quantile(rows, [0.25, 0.5, 0.75], axis=1)
    return middle.tolist(), ((high - low) / 1.349).clip(1e-6).tolist()


def _ranks(ordered: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each score, how many of the ascending `ordered` are below it, and how many not above."""
    return np.searchsorted(ordered, scores, "left"), np.searchsorted(ordered, scores, "right")


def _fpr95(positive: np.ndarray, scores: np.ndarray) -> float:
    """The false positive rate at the first threshold whose true positive rate reaches 95%."""
    from sklearn.metrics import roc_curve

    false, true, _ = roc_curve(positive, scores, drop_intermediate=False)
    return float(false[np.searchsorted(true, 0.95)])


def _resample_counts(name: str, size: int) -> Iterator[np.ndarray]:
    """Yield (REPLICATES_AT_ONCE, size) counts of each image's draws, seeded by `name`."""
    random = np.random.default_rng(zlib.crc32(name.encode()))
    offsets = size * np.arange(REPLICATES_AT_ONCE)[:, None]
    for _ in range(REPLICATES // REPLICATES_AT_ONCE):
        drawn = random.integers(size, size=(REPLICATES_AT_ONCE, size)) + offsets
        yield np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
