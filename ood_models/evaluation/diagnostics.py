"""How collapsed a classifier's features are, and how well its confidence is calibrated."""

from typing import Any

import numpy as np

from ood_models.detectors.gaussian import Gaussians
from ood_models.detectors.logits import log_sum_exp, softmax
from ood_models.errors import UserError
from ood_models.features.embeddings import Features, l2_normalise, required

BINS = 15


def predicted(features: Features) -> np.ndarray:
    """(N,) class that the head predicts for each image. A pair of networks sums its logits."""
    logits = (c.logits + (c.second.logits if c.second else 0) for c in features.chunks())
    return np.concatenate([np.empty(0, int), *(each.argmax(axis=1) for each in logits)])


def checked_accuracy(features: Features) -> float:
    """A classifier's accuracy, or a UserError if that is near chance.

    Wrong preprocessing or class order shows in no other way.
    """
    accuracy = float(np.mean(predicted(features) == features.labels))
    chance = 1 / len(required(features.head, "a classifier's head").weight)
    if accuracy < chance + 0.1 * (1 - chance):
        raise UserError(
            f"The classifier's accuracy, {100 * accuracy:.1f}%, is near chance "
            f"({100 * chance:.1f}%). Check --class-order, --mean, --std and --image-size against "
            "how it was trained."
        )
    return accuracy


def collapse(train: Features) -> dict[str, float]:
    """Within-class (WFC) and class-mean (CFC) feature collapse; lower is more collapsed.

    These are the DML supplement's equations 2 and 3. As printed, CFC divides the class means by the
    norm of all N features, and so depends on N. Ours divides them by their own norm. A cosine
    head's weights count at length 1. `wfc_unit` is the WFC of h/‖h‖, on which center loss acts.
    """
    classes = Gaussians.of(train, lambda chunk: chunk.embeddings.astype(float))
    head = required(train.head, "a classifier's head")
    weight = (l2_normalise(head.weight) if head.kind == "cosine" else head.weight)[classes.labels]
    gaps = l2_normalise(classes.means.reshape(1, -1)) - l2_normalise(weight.reshape(1, -1))
    return {
        "wfc": _wfc(classes),
        "wfc_unit": _wfc(Gaussians.of(train, lambda chunk: l2_normalise(chunk.embeddings))),
        "cfc": float(np.linalg.norm(gaps.reshape(weight.shape), axis=1).sum()),
    }


def _wfc(classes: Gaussians) -> float:
    """trace(Σ_W·Σ_B⁺) / K, for the covariances within and between K classes."""
    # Σ_B = AᵀA / K for centred means A, so Σ_B⁺ = K·A⁺·A⁺ᵀ, and the two Ks cancel.
    inverse = np.linalg.pinv(classes.means - classes.means.mean(axis=0), rtol=1e-6)
    return float(np.trace(inverse.T @ classes.covariance @ inverse))


def reliability(logits: np.ndarray, labels: np.ndarray) -> list[tuple[float, float, float]]:
    """For each occupied bin of confidence: its share of images, mean confidence and accuracy."""
    confidence, correct = softmax(logits).max(axis=1), logits.argmax(axis=1) == labels
    bins = np.ceil(confidence * BINS)
    return [
        (float(inside.mean()), float(confidence[inside].mean()), float(correct[inside].mean()))
        for inside in (bins == number for number in np.unique(bins))
    ]


def ece(logits: np.ndarray, labels: np.ndarray) -> float:
    """Expected calibration error of (N, K) logits, over BINS equal-width bins of confidence."""
    return sum(share * abs(conf - acc) for share, conf, acc in reliability(logits, labels))


def best_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The T that gives softmax(logits / T) the least cross-entropy."""
    from scipy.optimize import minimize_scalar  # Slow, and scoring never needs it.

    def loss(log_temperature: float) -> float:
        scaled = logits / np.exp(log_temperature)
        return float((log_sum_exp(scaled) - scaled[np.arange(len(labels)), labels]).mean())

    return float(np.exp(minimize_scalar(loss, bounds=(-6, 6)).x))


def confidence(
    held_out: np.ndarray, labels: np.ndarray | None, test: np.ndarray, test_labels: np.ndarray
) -> dict[str, Any]:
    """Accuracy, ECE and reliability bins of the (N, K) `test` logits.

    Given the `labels` of the `held_out` logits, also the temperature fitted on them and the test
    ECE at that temperature.
    """
    figures = {
        "accuracy": float(np.mean(test.argmax(axis=1) == test_labels)),
        "ece": ece(test, test_labels),
        "reliability": reliability(test, test_labels),
    }
    if labels is None:
        return figures
    scale = best_temperature(held_out, labels)
    return figures | {"ece_scaled": ece(test / scale, test_labels), "temperature": scale}


def diagnose(
    names: tuple[str, ...], train: Features, held_out: Features, test: Features, labelled: bool
) -> dict[str, dict[str, Any]]:
    """The `confidence` and `collapse` metrics of each network, by its name in `names`.

    A pair also gets `confidence` for both ways of summing their logits (the DML supplement's
    section D). Temperature scaling needs `held_out` to be `labelled` with the network's classes.
    """
    sets = [(train, held_out, test)]
    if train.second and held_out.second and test.second:
        sets.append((train.second, held_out.second, test.second))
    logits = {
        name: (each[1].logits, each[2].logits) for name, each in zip(names, sets, strict=True)
    }
    if len(sets) == 2:
        pairs = list(zip(*logits.values(), strict=True))
        for name, form in {"summed logits": np.asarray, "summed unit logits": l2_normalise}.items():
            held, tested = (form(first) + form(second) for first, second in pairs)  # type: ignore[operator]
            logits[name] = held, tested
    found = {
        name: confidence(held, held_out.labels if labelled else None, tested, test.labels)
        for name, (held, tested) in logits.items()
    }
    for name, each in zip(names, sets, strict=True):
        found[name] |= collapse(each[0])
    return found
