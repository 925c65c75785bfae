"""Encoded images to embeddings, keeping every core or the GPU busy."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice

import numpy as np
import torch

from ood_models.data.decode import UnreadableImage, decode
from ood_models.data.imageset import Encoded
from ood_models.errors import UserError
from ood_models.networks.network import Network
from ood_models.networks.runtime import Runtime

Embedding = np.ndarray | UnreadableImage

# Batch sizes at 224 px. A CPU is fastest while a batch's activations fit in its cache.
CPU_BATCH, GPU_BATCH = 4, 64


class Encoder:
    """One single-threaded worker per core decodes, resizes and embeds a batch of its own.

    On a CPU that beats splitting each operation over the cores. With a GPU the workers take turns
    at the model, so the others' decoding overlaps it.
    """

    def __init__(self, network: Network, runtime: Runtime, batch_size: int | None = None) -> None:
        self.preprocessing, self.runtime = network.preprocessing, runtime
        self.on_cpu = runtime.device == "cpu"
        fewer_pixels = min((224 / self.preprocessing.size) ** 2, 16)
        base = CPU_BATCH if self.on_cpu else GPU_BATCH
        self.batch_size = batch_size or max(1, round(base * fewer_pixels))
        self._turn = nullcontext() if self.on_cpu else threading.Lock()
        self.model = network.build().to(runtime.device).to(memory_format=torch.channels_last)
        if self.on_cpu and runtime.precision != "float32":
            self.model.to(runtime.dtype)
            for module in self.model.modules():
                if hasattr(module, "fused_attn"):
                    # PyTorch's fused CPU kernel takes twice as long as two 16-bit matmuls.
                    module.fused_attn = False

    def embed(self, images: Iterable[Encoded]) -> Generator[Embedding, None, None]:
        """For each image in order, its (d,) float32 embedding or why it has none."""
        cores, images = torch.get_num_threads(), iter(images)
        pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))
        pending: deque[Future[list[Embedding]]] = deque()
        try:
            while batch := list(islice(images, self.batch_size)):
                pending.append(pool.submit(self._embed_batch, batch))
                if len(pending) > 2 * cores:
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(cores)

    def _embed_batch(self, batch: list[Encoded]) -> list[Embedding]:
        failures: dict[int, UnreadableImage] = {}

        def decoded() -> Iterator[np.ndarray]:
            for position, image in enumerate(batch):
                try:
                    if isinstance(image, UnreadableImage):
                        raise image
                    yield decode(image, self.preprocessing.scaled_side)
                except UnreadableImage as reason:
                    failures[position] = UnreadableImage(str(reason))
                    yield np.zeros((1, 1, 3), np.uint8)  # Holds the place; its output is dropped.

        embeddings = self._forward(self.preprocessing.resize(decoded()))
        return [failures.get(position, row) for position, row in enumerate(embeddings)]

    def _forward(self, pixels: torch.Tensor) -> np.ndarray:
        with self._turn, torch.inference_mode():
            inputs = self.preprocessing.normalise(pixels.to(self.runtime.device))
            with nullcontext() if self.on_cpu else self.runtime.autocast():
                outputs = self.model(inputs.to(self.runtime.dtype))
            embeddings = outputs.float().cpu().numpy()
        if not np.isfinite(embeddings).all():
            raise UserError(
                f"The backbone gave non-finite features in {self.runtime.precision}. "
                "Check its weights, or pass --precision float32."
            )
        return embeddings
