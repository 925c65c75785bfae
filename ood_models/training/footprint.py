"""How much memory a training job takes, estimated before it starts."""

import math

import torch

from ood_models.networks.network import Network
from ood_models.settings.recipes import Recipe
from ood_models.training.batches import RESIDENT_BYTES

PROCESS_BYTES = 600 << 20  # Python with PyTorch and timm loaded
WEIGHT_COPIES = 10  # weights, gradients and two moments; a checkpoint copies three of them twice
ACTIVATION_COPIES = 1.5  # for their gradients, and what the allocator keeps


def worker_bytes(recipe: Recipe, network: Network, workers: int, device: str) -> int:
    """One worker's peak use of main memory. It errs high: float32, and nothing recomputed."""
    model = network.build()
    fixed = PROCESS_BYTES + RESIDENT_BYTES
    fixed += WEIGHT_COPIES * sum(each.nbytes for each in model.parameters())
    if device == "cuda":
        return fixed
    images = math.ceil(recipe.batch_size / (workers * recipe.accumulate))
    images *= recipe.objective.views * recipe.objective.passes
    return fixed + int(ACTIVATION_COPIES * images * _activation_bytes(model, network))


def _activation_bytes(model: torch.nn.Module, network: Network) -> int:
    """What autograd keeps of one image's forward pass."""
    kept: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: torch.Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    pixels = network.preprocessing.normalise(torch.zeros(1, 3, *network.preprocessing.shape))
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: pixels):
        model(pixels)
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)
