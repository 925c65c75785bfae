"""`python -m benchmarks [NAME…]` prints a table for each benchmark."""

import argparse
import importlib
import os
import tempfile
from multiprocessing import forkserver

from ood_models.settings import DEFAULT_BACKBONE

BENCHMARKS = ("extraction", "detectors", "training", "scoring", "cold", "repeat")
BY_NAME = ("scale", "feeding", "inspection", "inspection_scale", "audit", "drift")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(BENCHMARKS + BY_NAME)}")
    parser.add_argument("--data", default="digits", help="a built-in name or a dataset's folder")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", nargs="+", default=["all"], help="inspection: image counts")
    parser.add_argument("--preset", default="default", help="inspection: our preset")
    parser.add_argument("--peer", help="the Python of an environment with anomalib or cleanlab")
    parser.add_argument("--outliers", help="audit: images of something else")
    parser.add_argument("--peer-train", type=int, default=64, help="inspection: its most images")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["MOOD_HOME"]:
        # A process inherits its parent's peak memory, so contenders come from one that is small.
        forkserver.ensure_running()
        for name in options.names or BENCHMARKS:
            importlib.import_module(f"benchmarks.{name}").run(options)


if __name__ == "__main__":
    main()
