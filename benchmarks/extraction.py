"""From encoded images to features: ours, which also writes Parquet, against timm loops."""

import io
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.harness import race, show
from ood_models.data.datasets import locate, open_dataset
from ood_models.data.imageset import ImageSet
from ood_models.extraction import extract
from ood_models.networks.network import Network
from ood_models.networks.resolve import resolve_network
from ood_models.networks.runtime import choose_runtime


def sample(options: Namespace, downloads: str) -> ImageSet:
    images = open_dataset(locate(options.data, Path(downloads))).train
    return images.take(np.arange(min(len(images), options.images)))


def ours(images: ImageSet, network: Network) -> None:
    with tempfile.TemporaryDirectory() as store:
        extract([images], network, choose_runtime(), store)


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


def timm_loop(images: ImageSet, network: Network, batch: int, autocast: bool) -> np.ndarray:
    device = choose_runtime().device
    model = timm.create_model(network.name, pretrained=True, num_classes=0, **network.model_args)
    model.to(device).eval()
    # On a CPU, loader processes only take cores from the model.
    loader = DataLoader(Decoded(images, network), batch, num_workers=0 if device == "cpu" else 8)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=autocast):
        return torch.cat([model(x.to(device)).float().cpu() for x in loader]).numpy()


def run(options: Namespace) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        images = sample(options, downloads)
        network = resolve_network(options.backbone)
        contenders = {
            "mood": partial(ours, images, network),
            "timm, bfloat16 autocast, batch 8": partial(timm_loop, images, network, 8, True),
            "timm, float32, batch 64": partial(timm_loop, images, network, 64, False),
        }
        title = f"Extraction: {len(images):,} images, {options.backbone}"
        show(title, race(contenders, options.rounds), len(images))
