"""Whether a batch as a whole differs from the normal images.

Both tests compare two finite samples, so they allow for the chance in the normal one too.
"""

import math

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.evaluation.metrics import auroc
from ood_models.features.embeddings import l2_normalise

MOST_ROWS, FEWEST_ROWS = 512, 5  # of each sample, in the test of features
PERMUTATIONS = 1999


def drift_p(
    calibration: np.ndarray, scores: np.ndarray, normal: np.ndarray | None, batch: np.ndarray
) -> float:
    """The p-value from a batch's scores and, if there are `normal` ones, its (N, d) embeddings.

    The two tests share the level equally.
    """
    higher = rank_test(calibration, scores)
    if normal is None or len(batch) < FEWEST_ROWS:
        return higher
    return min(1.0, 2 * higher, 2 * shift_test(normal, batch))


def rank_test(normal: np.ndarray, batch: np.ndarray) -> float:
    """Mann and Whitney's one-sided p-value that the batch's scores are higher."""
    n, m = len(normal), len(batch)
    excess = (auroc(normal, batch) - 0.5) * n * m - 0.5
    return math.erfc(excess / math.sqrt(n * m * (n + m + 1) / 6)) / 2


def shift_test(normal: np.ndarray, batch: np.ndarray) -> float:
    """The permutation p-value of the distance between the two samples' mean embeddings.

    They are whitened by the covariance of both together, plus its mean variance.
    """
    samples = [each[evenly_spaced(len(each), MOST_ROWS)] for each in (normal, batch)]
    rows = l2_normalise(np.vstack(samples))
    left, singular, _ = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    ridge = np.mean(singular**2) + 1e-12
    whitened = left * (singular / np.sqrt(singular**2 + ridge))
    in_batch = np.arange(len(rows)) >= len(samples[0])
    drawn = np.random.default_rng(0).permuted(np.tile(in_batch, (PERMUTATIONS, 1)), axis=1)
    distances = np.linalg.norm(np.vstack([in_batch, drawn]) @ whitened, axis=1)
    return float(np.mean(distances >= distances[0] - 1e-9))
