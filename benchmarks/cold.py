"""A first sweep, from command to table, against a script of timm and pytorch-ood.

The script runs at 224 px. Ours runs at the size below, and counts only if its AUROC is no lower.
"""

import json
import sys
import tempfile
from argparse import Namespace
from functools import partial

from benchmarks.harness import MOOD, command, race, show

IMAGE_SIZE = 168


def ours(*words: object) -> float:
    with tempfile.TemporaryDirectory() as store:
        output = command(MOOD, "sweep", *words, "--json", MOOD_STORAGE=store)
    return json.loads(output)["mean_auroc"]


def run(options: Namespace) -> None:
    from mood.infra import workspace
    from ood_models.data.datasets import locate, open_dataset

    source = locate(options.data, workspace.folder("datasets"))
    data = open_dataset(source, "standard")
    test = options.images // (5 * len(data.train.classes))
    train = max(4 * test, 20)
    count = len(data.train.first_per_class(train)) + len(data.test.first_per_class(test))
    flags = f"--train-per-class={train}", f"--test-per-class={test}", f"--image-size={IMAGE_SIZE}"
    script = "benchmarks.cold_peer", source.path, options.backbone, train, test
    contenders = {
        f"mood sweep at {IMAGE_SIZE} px": partial(
            ours, options.data, f"--backbone={options.backbone}", *flags
        ),
        "timm and pytorch-ood": partial(command, sys.executable, "-m", *script),
    }
    timings = race(contenders, options.rounds)
    show(f"A cold sweep of {count:,} images", timings, count)
    print("\nMean AUROC:", *(f"{100 * float(each.result):.2f}" for each in timings.values()))
