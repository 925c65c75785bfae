"""anomalib's default PatchCore, for `benchmarks.inspection`. It runs in anomalib's environment.

It reads {"train": […], "test": […]} from the file that it is given, and prints its figures as JSON.
The model is called directly, which spares it Lightning's validation pass and its pictures.
"""

import json
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore

BATCH = 1  # On a CPU, larger batches score no faster.


def batches(peer: Patchcore, files: list[str]) -> Iterator[torch.Tensor]:
    for start in range(0, len(files), BATCH):
        images = (read_image(file, as_tensor=True) for file in files[start : start + BATCH])
        yield torch.stack(list(map(peer.pre_processor.transform, images)))


@torch.no_grad()
def main() -> None:
    files, started = json.loads(Path(sys.argv[1]).read_bytes()), time.perf_counter()
    peer = Patchcore()
    for batch in batches(peer, files["train"]):
        peer.model.train()(batch)
    peer.fit()
    fitted = time.perf_counter()
    scores = [peer.model.eval()(batch).pred_score for batch in batches(peer, files["test"])]
    figures = {
        "fit": fitted - started,
        "score": time.perf_counter() - fitted,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "scores": torch.cat(scores).flatten().tolist(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
