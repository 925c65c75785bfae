"""`python -m benchmarks.validation DATA OUT TRAIN TEST` cuts a dataset out of DATA's training file.

OUT gets each class's first TRAIN images as its training split and the next TEST as its test
split. Defaults are chosen by running `mood` on such datasets, never on real test files.
"""

import sys
from pathlib import Path

import pyarrow.parquet as pq

from ood_models.data.datasets import TRAIN, Source, open_images


def main(data: str, out: str, train: str, test: str) -> None:
    images = open_images(Source.at(data), TRAIN, labelled=True)
    (file,) = images.files
    first, both = (images.first_per_class(n).rows for n in (int(train), int(train) + int(test)))
    Path(out).mkdir(parents=True)
    for split, rows in {"train": first, "test": sorted(set(both) - set(first))}.items():
        pq.write_table(pq.read_table(file).take(rows), Path(out, f"{split}.parquet"))


if __name__ == "__main__":
    main(*sys.argv[1:])
