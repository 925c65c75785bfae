"""The score of a whole image: its preprocessing, and each detector that can be exported."""

from collections.abc import Callable

import torch
from torch import Tensor

from ood_models.detectors import Detector
from ood_models.detectors.joined import NEIGHBOURS, RelativeKNN, RelativeLocal, RelativeTight
from ood_models.detectors.knn import KNN
from ood_models.detectors.local import LOCAL_K, LocalMahalanobis
from ood_models.detectors.mahalanobis import ClassMahalanobis, Mahalanobis, RelativeMahalanobis
from ood_models.networks.preprocessing import CIFAR_SIZED, DCT_MIN_SIDE, Preprocessing
from ood_models.onnx import operations

State = dict[str, Tensor]


def network_input(pixels: Tensor, steps: Preprocessing) -> Tensor:
    """What `Preprocessing` makes of (3, H, W) pixels: a normalised batch of one."""
    sides, scaled = operations.sides(pixels), steps.shape_at(steps.scaled_side)
    share = torch.minimum(sides[0] / steps.shape[0], sides[1] / steps.shape[1])
    spans = [(share * n).round().clamp(min=1) for n in steps.shape] if steps.crop else sides
    starts = [((side - span) / 2).round() for side, span in zip(sides, spans, strict=True)]
    axes = list(zip(pixels.shape[1:], scaled, starts, spans, strict=True))
    kind = steps.interpolation.replace("dct", "bicubic")
    weights = [operations.resampling(n, new, kind, start, span) for n, new, start, span in axes]
    resized = operations.apply(pixels, *weights)
    if steps.interpolation == "dct" and not steps.width:
        down, across = (_cosine_series(*axis) for axis in axes)
        largest = min(CIFAR_SIZED, steps.scaled_side - 1)
        small = (torch.minimum(*spans) >= DCT_MIN_SIDE) & (torch.maximum(*spans) <= largest)
        enlarged = down[0] @ (down[1] @ pixels @ across[1].T) @ across[0].T
        resized = torch.where(small, operations.as_bytes(enlarged), resized)
    return steps.normalise(steps.centre(resized[None]))


def _cosine_series(length: int, new: int, start: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices: from a cosine series to `new` pixels, and from `span` pixels to theirs."""
    order, old = torch.arange(CIFAR_SIZED), (torch.arange(length) + 0.5 - start).float()
    at_new = torch.cos(torch.pi * (torch.arange(new)[:, None] + 0.5) / new * order)
    at_old = torch.cos(torch.pi * old / span.float() * order[:, None]) * ((old > 0) & (old < span))
    return at_new, at_old * ((1 + (order > 0)) * (order < span) / span.float())[:, None]


def unit(vector: Tensor) -> Tensor:
    return vector / vector.square().sum().sqrt().clamp(min=1e-30)


def _whitened(detector: Mahalanobis, state: State, embedding: Tensor) -> Tensor:
    vector = unit(embedding) if detector.normalise else embedding
    return (vector - state["mean"]) @ state["whitening"].double()


def _one_gaussian(detector: Mahalanobis, state: State, embedding: Tensor) -> Tensor:
    return _whitened(detector, state, embedding).square().sum()


def _nearest_class(detector: Mahalanobis, state: State, embedding: Tensor) -> Tensor:
    return (_whitened(detector, state, embedding) - state["centres"]).square().sum(1).min()


def _relative(detector: Mahalanobis, state: State, embedding: Tensor) -> Tensor:
    whitened = _whitened(detector, state, embedding)
    between = (whitened @ state["between"]).square().sum()
    return _nearest_class(detector, state, embedding) - whitened.square().sum() + between


def _cosines(state: State, embedding: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest cosines with the bank's rows, and those rows' indices."""
    return (state["bank"] @ unit(embedding).float()).topk(min(k, len(state["bank"])))


def _local(query: Tensor, near: Tensor, ridge_for: Callable[[Tensor], Tensor]) -> Tensor:
    """`local_distance` of one query from its (k, d) neighbours."""
    k, mean = len(near), near.double().mean(0)
    centred, offset = near - mean, query - mean
    ridge = ridge_for(centred.square().sum() / k) + 1e-6
    gram, along = centred @ centred.T + ridge * torch.eye(k), centred @ offset
    return offset.square().sum() - (along * operations.solve(gram, along)).sum() + ridge / k


def _local_gaussian(detector: Mahalanobis, state: State, embedding: Tensor) -> Tensor:
    query, bank = _whitened(detector, state, embedding), state["bank"]
    near = (bank @ query.float() - state["halves"]).topk(min(LOCAL_K, len(bank))).indices
    return _local(query, bank[near], lambda variance: variance / 4)


def _relative_knn(detector: Mahalanobis, state: State, embedding: Tensor) -> Tensor:
    near = 1 - _cosines(state, embedding, NEIGHBOURS)[0].double().mean()
    return (torch.stack([_relative(detector, state, embedding), near]) / state["spread"]).sum()


def _relative_local(detector: RelativeLocal, state: State, embedding: Tensor) -> Tensor:
    rows = state["bank"][_cosines(state, embedding, LOCAL_K)[1]]
    near = _local(unit(embedding), rows, detector.ridge)
    return (torch.stack([_relative(detector, state, embedding), near]) / state["spread"]).sum()


def _knn(detector: KNN, state: State, embedding: Tensor) -> Tensor:
    return 1 - _cosines(state, embedding, detector.k)[0][-1].double()


SCORES: dict[type[Detector], Callable[..., Tensor]] = {
    Mahalanobis: _one_gaussian,
    ClassMahalanobis: _nearest_class,
    RelativeMahalanobis: _relative,
    LocalMahalanobis: _local_gaussian,
    KNN: _knn,
    RelativeKNN: _relative_knn,
    RelativeLocal: _relative_local,
    RelativeTight: _relative_local,
}
"""From a detector, its state and one (d,) float64 embedding to its score."""
