"""Encoded images to embeddings, keeping every core or the GPU busy."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import torch

from ood_models.batching import prefetch_map
from ood_models.data.decoding.decode import UnreadableImage
from ood_models.data.imageset import Encoded
from ood_models.errors import UserError
from ood_models.features.embeddings import POOLED
from ood_models.features.readouts import ForwardPass, make_readout
from ood_models.inference.folded_blocks import optimise_for_inference
from ood_models.inference.patch_features import PatchFeatures
from ood_models.inference.runtime import Runtime
from ood_models.networks.head import HeadLayer
from ood_models.networks.network import Network
from ood_models.networks.parts import take_parts

T = TypeVar("T")
Embedding = np.ndarray | UnreadableImage

# Batch sizes at 224 px. A CPU is fastest while a batch's activations fit in its cache.
CPU_BATCH, GPU_BATCH = 2, 64


class Encoder:
    """Turns encoded images into features. Each core decodes, resizes and embeds its own batch.

    On a CPU that beats splitting each operation over the cores. With a GPU the workers take turns
    at the model, so the others' decoding overlaps it.
    """

    def __init__(
        self,
        network: Network,
        runtime: Runtime,
        batch_size: int | None = None,
        readouts: Sequence[str] = (POOLED,),
    ) -> None:
        self.readouts = list(map(make_readout, readouts))
        self.gradients = any(each.gradients for each in self.readouts)
        self.runtime = runtime = runtime.for_network(network, self.gradients)
        self.preprocessing, self.on_cpu = network.preprocessing, runtime.device == "cpu"
        fewer_pixels = min((224 / self.preprocessing.size) ** 2, 16)
        base = CPU_BATCH if self.on_cpu else GPU_BATCH
        self.batch_size = batch_size or max(1, round(base * fewer_pixels))
        self._turn = nullcontext() if self.on_cpu else threading.Lock()
        self.model: Any = network.build()
        self.parts = take_parts(self.model).requires_grad_(False).to(runtime.device)
        if depths := self.readouts[0].depths:
            self.model = PatchFeatures(self.model, runtime, depths, self.preprocessing.size)
        else:
            self.model = optimise_for_inference(self.model, runtime, self.gradients)
        managers = (getattr(each, "using_all_cores", None) for each in self.model.modules())
        self.using_all_cores: Any = next(filter(None, managers), nullcontext)
        head = network.head()
        self.head = HeadLayer(head).requires_grad_(False).to(runtime.device) if head else None

    def embed(self, images: Iterable[Encoded]) -> Generator[Embedding, None, None]:
        """For each image in order, its first readout as (d,) float32, or why it has none."""
        with closing(self.read(images)) as results:
            yield from (each[0] for each in results)

    def read(self, images: Iterable[Encoded]) -> Generator[tuple[Embedding, ...], None, None]:
        """Like `embed`, with every readout for each image."""
        return self.in_parallel(self._read_batch, images, self.batch_size)

    def in_parallel(
        self, work: Callable[[list[Encoded]], list[T]], images: Iterable[Encoded], size: int
    ) -> Generator[T, None, None]:
        """Yield each image's result in order, from `work` on batches of `size`, one to a core."""
        cores, images = torch.get_num_threads(), iter(images)
        first = list(islice(images, size + 1))
        if len(first) <= size:  # A lone batch has every core to itself.
            with self.using_all_cores():
                results = work(first) if first else []
            yield from results
            return
        images = chain(first, images)
        pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))
        batches = iter(lambda: list(islice(images, size)), [])
        try:
            yield from chain.from_iterable(prefetch_map(pool, work, batches, 2 * cores))
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(cores)

    def _read_batch(self, images: list[Encoded]) -> list[tuple[Embedding, ...]]:
        """Decode a batch, and take every readout of it."""
        pixels, failures = self.preprocessing.read(images)
        arrays = [each.numpy(force=True) for each in self.run(pixels)]
        return [tuple(failures.get(at, each[at]) for each in arrays) for at in range(len(images))]

    def run(self, pixels: torch.Tensor) -> list[torch.Tensor]:
        """Every readout of (N, 3, H, W) pixels from 0 to 255, in float32 on the device."""
        steps = self.preprocessing
        with self._turn, torch.inference_mode(not self.gradients):
            inputs = steps.normalise(steps.centre(pixels).to(self.runtime.device))
            batch = ForwardPass(inputs, self.forward, self.head, steps.std, steps.mean, self.parts)
            found = [each.read(batch).float() for each in self.readouts]
        if not all(each.isfinite().all() for each in found):
            raise UserError(
                f"The backbone gave non-finite features in {self.runtime.precision}. "
                "Check its weights, or pass --precision float32."
            )
        return found

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """The backbone in the runtime's precision: (N, C, H, W) to (N, d)."""
        with nullcontext() if self.on_cpu else self.runtime.autocast():
            return self.model(inputs.to(self.runtime.dtype))
