"""One epoch, with loading and augmentation: our loop against plain float32 PyTorch."""

import tempfile
from argparse import Namespace
from functools import partial

import numpy as np
import torch
from torchvision import transforms

from benchmarks.extraction import Decoded, loader, sample
from benchmarks.harness import race, show
from ood_models.data.imageset import ImageSet
from ood_models.inference.runtime import choose_runtime
from ood_models.networks.network import Network
from ood_models.networks.resolve import random_network, resolve_network, untrained_network
from ood_models.settings.recipes import Recipe, make_recipe
from ood_models.training.job import Job
from ood_models.training.loop import train


def ours(images: ImageSet, network: Network, recipe: Recipe) -> None:
    with tempfile.TemporaryDirectory() as store:
        train(Job.of(recipe, network, images, images.take(np.arange(1)), store, choose_runtime()))


def plain(images: ImageSet, network: Network, recipe: Recipe) -> None:
    device, size = choose_runtime().device, network.preprocessing.size
    backbone = network.build(**({"drop_rate": recipe.dropout} if recipe.dropout else {}))
    for name, module in backbone.named_modules():
        if isinstance(module, torch.nn.Dropout):  # Our WRN has a quicker one.
            backbone.set_submodule(name, torch.nn.Dropout(module.p))
    model = (
        torch.nn.Sequential(backbone, torch.nn.LazyLinear(len(images.classes))).to(device).train()
    )
    kind = (
        partial(torch.optim.SGD, momentum=0.9) if recipe.optimizer == "sgd" else torch.optim.AdamW
    )
    optimizer = kind(model.parameters(), recipe.lr, weight_decay=recipe.weight_decay)
    data = Decoded(images, network)
    data.transform.transforms[1:1] = [
        transforms.RandomCrop(size, size // 8),
        transforms.RandomHorizontalFlip(),
    ]
    pairs = torch.utils.data.StackDataset(data, images.labels)
    for inputs, labels in loader(pairs, recipe.batch_size, training=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()
    if device != "cpu":
        torch.accelerator.synchronize()


def run(options: Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        images = sample(options, scratch)
        jobs = {
            "WRN-40-2": (
                random_network(untrained_network("wrn-40-2"), 0, scratch),
                make_recipe("cross-entropy", schedule="dml-cifar", epochs=1),
            ),
            "ViT fine-tuning at 112 px": (
                resolve_network(options.backbone, image_size=112),
                make_recipe("finetune", epochs=1),
            ),
        }
        for name, job in jobs.items():
            contenders = {
                "mood": partial(ours, images, *job),
                "PyTorch, float32": partial(plain, images, *job),
            }
            show(
                f"Training: {name}, {len(images):,} images",
                race(contenders, options.rounds),
                len(images),
            )
