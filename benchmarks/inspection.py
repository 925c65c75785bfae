"""The default detector on inspection data, beside anomalib's PatchCore.

`--data` is a category in MVTec AD's layout, or a folder of them. `--peer` is the Python of an
environment that has anomalib. Each of `--train` is a count of training images, or `all`.
PatchCore's fit grows with the square of that, so it runs only up to `--peer-train`.
"""

import json
import sys
import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

import numpy as np

from benchmarks.harness import command, race
from ood_models.batching import evenly_spaced
from ood_models.data.datasets import TEST, TRAIN, Source, open_images
from ood_models.data.imageset import ImageSet
from ood_models.data.sources.verdicts import is_good
from ood_models.evaluation.metrics import auroc

HEADER = (
    *("Set", "Training images", "Detector", "AUROC", "Odd files", "Even files", "Pixel AUROC"),
    *("AUPRO", "Caught", "False alarms", "Fit s", "Images/s", "Peak GB"),
)


def ours(train: ImageSet, test: ImageSet, good: np.ndarray, preset: str) -> dict[str, Any]:
    """Times include loading the network and, for scoring, making each map at full size."""
    from ood_models import OODDetector
    from ood_models.evaluation.defects import Judged, by_pixel

    started = time.perf_counter()
    detector = OODDetector(preset=preset).fit(train)
    fitted, rows, maps = time.perf_counter(), [], []
    for row, heatmap, _ in detector._fitted.results(test.encoded()):
        assert heatmap is not None
        heatmap.pixels()
        rows.append(row)
        maps.append(heatmap)
    times = {"fit": fitted - started, "score": time.perf_counter() - fitted}
    scores, flagged = (np.array([row[key] for row in rows]) for key in ("score", "is_ood"))
    judged = Judged(test, scores, flagged, maps)
    pixels = by_pixel(judged.take(np.flatnonzero(~good)), [judged.take(np.flatnonzero(good))])
    return times | pixels | {"scores": scores, "flagged": flagged}


def peer(python: str, train: ImageSet, test: ImageSet) -> dict[str, Any]:
    parts = {"train": train, "test": test}
    with tempfile.NamedTemporaryFile("w") as listed:
        json.dump({k: [s.files[n] for n in s.sources] for k, s in parts.items()}, listed)
        listed.flush()
        output = command(python, "-P", Path(__file__).with_name("inspection_peer.py"), listed.name)
    return json.loads(output.splitlines()[-1])


def cells(found: dict[str, Any], test: ImageSet, good: np.ndarray) -> list[str]:
    """A row's figures. The odd files are the first, third and so on of each test folder."""
    scores, flagged = np.array(found["scores"]), found.get("flagged")
    odd = (np.arange(len(test)) - np.searchsorted(test.labels, test.labels)) % 2 == 0
    shares = [auroc(scores[good & part], scores[~good & part]) for part in (odd | ~odd, odd, ~odd)]
    shares += [found.get("pixel_auroc"), found.get("aupro")]
    return [
        *("" if each is None else f"{100 * each:.1f}" for each in shares),
        *("" if flagged is None else f"{flagged[p].sum()} of {p.sum()}" for p in (~good, good)),
        f"{found['fit']:.0f}",
        f"{len(test) / found['score']:.1f}",
        f"{found['peak'] / 1e9:.2f}",
    ]


def run(options: Namespace) -> None:
    root = Path(options.data)
    print("| " + " | ".join(HEADER) + " |\n" + "|---" * len(HEADER) + "|")
    for folder in (
        [root] if (root / "train").is_dir() else sorted(p.parent for p in root.glob("*/train"))
    ):
        every, test = (open_images(Source.at(str(folder)), split) for split in (TRAIN, TEST))
        good = np.array(list(map(is_good, test.classes)))[test.labels]
        for count in options.train:
            train = every if count == "all" else every.take(evenly_spaced(len(every), int(count)))
            (own,) = race({"": partial(ours, train, test, good, options.preset)}, 1).values()
            rows = {f"MOOD, {options.preset}": own.result | {"peak": own.peak_bytes}}
            if options.peer and len(train) <= options.peer_train:
                try:
                    rows["PatchCore"] = peer(options.peer, train, test)
                except CalledProcessError as error:  # Its coreset sometimes runs out of memory.
                    print(f"PatchCore failed: {error} {error.stderr[-500:]}", file=sys.stderr)
            for name, found in rows.items():
                line = [folder.name, str(len(train)), name, *cells(found, test, good)]
                print("| " + " | ".join(line) + " |", flush=True)
