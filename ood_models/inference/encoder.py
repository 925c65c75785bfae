"""Encoded images to embeddings, keeping every core or the GPU busy."""

import threading
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from ood_models.batching import prefetch_map
from ood_models.data.decoding.decode import UnreadableImage
from ood_models.data.imageset import Encoded
from ood_models.errors import UserError
from ood_models.inference.folded_blocks import optimise_for_inference
from ood_models.inference.runtime import Runtime
from ood_models.networks.head import HeadLayer
from ood_models.networks.network import Network

Embedding = np.ndarray | UnreadableImage

# Batch sizes at 224 px. A CPU is fastest while a batch's activations fit in its cache.
CPU_BATCH, GPU_BATCH = 2, 64


class Encoder:
    """One single-threaded worker per core decodes, resizes and embeds a batch of its own.

    On a CPU that beats splitting each operation over the cores. With a GPU the workers take turns
    at the model, so the others' decoding overlaps it.
    """

    def __init__(self, network: Network, runtime: Runtime, batch_size: int | None = None) -> None:
        runtime = runtime.for_network(network)
        self.preprocessing, self.runtime = network.preprocessing, runtime
        self.on_cpu = runtime.device == "cpu"
        fewer_pixels = min((224 / self.preprocessing.size) ** 2, 16)
        base = CPU_BATCH if self.on_cpu else GPU_BATCH
        self.batch_size = batch_size or max(1, round(base * fewer_pixels))
        self._turn = nullcontext() if self.on_cpu else threading.Lock()
        self.perturbation = network.perturbation
        self.model = optimise_for_inference(
            network.build(), runtime, gradients=bool(self.perturbation)
        )
        lone = (
            each.using_all_cores
            for each in self.model.modules()
            if hasattr(each, "using_all_cores")
        )
        self.using_all_cores: Any = next(lone, nullcontext)
        if self.perturbation and (head := network.head()):
            self.head = HeadLayer(head).to(runtime.device)

    def embed(self, images: Iterable[Encoded]) -> Generator[Embedding, None, None]:
        """For each image in order, its (d,) float32 embedding or why it has none."""
        cores, images = torch.get_num_threads(), iter(images)
        first = list(islice(images, self.batch_size + 1))
        if len(first) <= self.batch_size:  # A lone batch has every core to itself.
            with self.using_all_cores():
                embedded = self._embed_batch(first) if first else []
            yield from embedded
            return
        images = chain(first, images)
        pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))
        batches = iter(lambda: list(islice(images, self.batch_size)), [])
        try:
            yield from chain.from_iterable(
                prefetch_map(pool, self._embed_batch, batches, 2 * cores)
            )
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(cores)

    def _embed_batch(self, batch: list[Encoded]) -> list[Embedding]:
        pixels, failures = self.preprocessing.read(batch)
        with self._turn:
            pixels = self.preprocessing.centre(pixels).to(self.runtime.device)
            inputs = self.preprocessing.normalise(pixels)
            if self.perturbation:
                inputs = self._perturbed(inputs, *self.perturbation)
            with torch.inference_mode():
                embeddings = self.forward(inputs).float().cpu().numpy()
        if not np.isfinite(embeddings).all():
            raise UserError(
                f"The backbone gave non-finite features in {self.runtime.precision}. "
                "Check its weights, or pass --precision float32."
            )
        return [failures.get(position, row) for position, row in enumerate(embeddings)]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        with nullcontext() if self.on_cpu else self.runtime.autocast():
            return self.model(inputs.to(self.runtime.dtype))

    def _perturbed(self, inputs: torch.Tensor, epsilon: float, temperature: float) -> torch.Tensor:
        """ODIN's step: every pixel moves by `epsilon` so as to raise the top class's softmax."""
        logits = self.head(self.forward(inputs.requires_grad_()))
        # Times the temperature, so that a 16-bit gradient does not round to zero.
        confidence = temperature * (logits / temperature).log_softmax(1).amax(1).sum()
        (gradient,) = torch.autograd.grad(confidence, inputs)
        std = inputs.new_tensor(self.preprocessing.std).view(-1, 1, 1)
        return inputs.detach() + epsilon * gradient.sign() / std
