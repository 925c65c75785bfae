"""From encoded images to features: ours, which also writes Parquet, against timm loops."""

import io
import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

from benchmarks.harness import race, show
from ood_models.batching import evenly_spaced
from ood_models.data.datasets import locate, open_dataset
from ood_models.data.imageset import ImageSet
from ood_models.detectors.mahalanobis import Mahalanobis
from ood_models.evaluation.metrics import auroc
from ood_models.features.embeddings import Features
from ood_models.features.extraction import extract, read_features
from ood_models.inference.folded_blocks import optimise_for_inference
from ood_models.inference.runtime import Runtime, choose_runtime
from ood_models.networks.architectures import unfuse_attention
from ood_models.networks.network import Network
from ood_models.networks.resolve import resolve_network


def sample(options: Namespace, downloads: str) -> ImageSet:
    images = open_dataset(locate(options.data, Path(downloads)), "standard").train
    return images.take(evenly_spaced(len(images), options.images))


def ours(images: ImageSet, network: Network, runtime: Runtime) -> np.ndarray:
    with tempfile.TemporaryDirectory() as store:
        extract([images], network, runtime, store)
        return read_features(images, [network], runtime, store).features.embeddings


class Decoded(Dataset):
    def __init__(self, images: ImageSet, network: Network) -> None:
        wanted = network.preprocessing
        self.encoded = list(images.encoded())
        self.transform = transforms.Compose(
            [
                transforms.Resize([wanted.size] * 2, transforms.InterpolationMode.BICUBIC),
                transforms.ToTensor(),
                transforms.Normalize(wanted.mean, wanted.std),
            ]
        )

    def __len__(self) -> int:
        return len(self.encoded)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(io.BytesIO(self.encoded[index])).convert("RGB"))


def loader(data: Dataset, batch: int, training: bool = False) -> DataLoader:
    """With forked workers for a GPU. On a CPU they would only take cores from the model."""
    workers, start = (8, "fork") if choose_runtime().device == "cuda" else (0, None)
    return DataLoader(
        data,
        batch,
        shuffle=training,
        drop_last=training,
        num_workers=workers,
        multiprocessing_context=start,
    )


def timm_loop(images: ImageSet, network: Network, batch: int, autocast: bool) -> np.ndarray:
    device = choose_runtime().device
    model = network.build().to(device)  # timm's own model, from its own loader
    batches = loader(Decoded(images, network), batch)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=autocast):
        return torch.cat([model(x.to(device)).float().cpu() for x in batches]).numpy()


def best_batch(network: Network, autocast: bool) -> int:
    device, seconds = choose_runtime().device, {}
    model = network.build().to(device)
    sizes = (2, 4, 8, 16) if device == "cpu" else (64, 128, 256, 512)
    inputs = torch.randn(sizes[-1], 3, *[network.preprocessing.size] * 2, device=device)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=autocast):
        for size in sizes:
            model(inputs[:size]).cpu()
            started = time.perf_counter()
            torch.cat([model(part) for part in inputs.split(size)]).cpu()
            seconds[size] = time.perf_counter() - started
    return min(seconds, key=seconds.__getitem__)


def arithmetic(network: Network) -> int:
    """The floating-point operations in our matrix products, for one image."""
    model = optimise_for_inference(network.build(), Runtime("cpu", "float32"))
    unfuse_attention(model)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, *[network.preprocessing.size] * 2))
    return counter.get_total_flops()


def matmuls(operations: int) -> None:
    runtime = choose_runtime()
    side = 2048 if runtime.device == "cpu" else 8192
    square = torch.randn(side, side, dtype=runtime.dtype, device=runtime.device)
    for _ in range(round(operations / (2 * side**3))):
        product = torch.nn.functional.linear(square, square)
    product[0].cpu()


def one_class_auroc(embeddings: np.ndarray, labels: np.ndarray) -> float:
    """Each class's even rows fit a Gaussian, and all the odd rows test it."""
    features, found = Features(embeddings, labels), []
    train, test = features.take(slice(0, None, 2)), features.take(slice(1, None, 2))
    for label in np.unique(test.labels):
        if (train.labels == label).sum() > 1:
            scores = Mahalanobis().fit(train.take(train.labels == label)).score(test)
            found.append(auroc(scores[test.labels == label], scores[test.labels != label]))
    return float(np.mean(found))


def run(options: Namespace) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        images = sample(options, downloads)
        network = resolve_network(options.backbone)
        auto = choose_runtime()
        contenders = {
            f"mood, {runtime.effective_precision(network)}": partial(ours, images, network, runtime)
            for runtime in (auto, choose_runtime(precision=auto.precision))
        }
        for name, autocast in {"bfloat16 autocast": True, "float32": False}.items():
            batch = best_batch(network, autocast)
            loop = partial(timm_loop, images, network, batch, autocast)
            contenders[f"timm, {name}, batch {batch}"] = loop
        ceiling = {
            "our arithmetic as bare matmuls": partial(matmuls, arithmetic(network) * len(images))
        }
        timings = race(contenders | ceiling, options.rounds)
        show(f"Extraction: {len(images):,} images, {options.backbone}", timings, len(images))
        aurocs = [one_class_auroc(timings[name].result, images.labels) for name in contenders]
        print("\nMean one-class AUROC, in that order:", *(f"{100 * a:.2f}" for a in aurocs))
