"""Built-in datasets. Each entry turns a place to keep it into a folder that `datasets` can open."""

import io
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import constants
from PIL import Image

from ood_models.data.downloads import Download
from ood_models.errors import UserError
from ood_models.progress import Progress

IMAGENET30 = {
    "acorn": "n12267677", "airliner": "n02690373", "ambulance": "n02701002",
    "american_alligator": "n01698640", "banjo": "n02787622", "barn": "n02793495",
    "bikini": "n02837789", "digital_clock": "n03196217", "dragonfly": "n02268443",
    "dumbbell": "n03255030", "forklift": "n03384352", "goblet": "n03443371",
    "grand_piano": "n03452741", "hotdog": "n07697537", "hourglass": "n03544143",
    "manhole_cover": "n03717622", "mosque": "n03788195", "nail": "n03804744",
    "parking_meter": "n03891332", "pillow": "n03938244", "revolver": "n04086273",
    "rotary_dial_telephone": "n03187595", "schooner": "n04147183", "snowmobile": "n04252077",
    "soccer_ball": "n04254680", "stingray": "n01498041", "strawberry": "n07745940",
    "tank": "n04389033", "toaster": "n04442312", "volcano": "n09472597",
}  # fmt: skip


def _hub(repo: str, revision: str, config: str, **sha256: str) -> Callable[[Path, Progress], Path]:
    def fetch(folder: Path, progress: Progress) -> Path:
        for split, checksum in sha256.items():
            name = f"{split}-00000-of-00001.parquet"
            url = f"{constants.ENDPOINT}/datasets/{repo}/resolve/{revision}/{config}/{name}"
            Download(url, name, f"sha256:{checksum}").fetch(folder, progress)
        return folder

    return fetch


def _digits(folder: Path, progress: Progress) -> Path:
    """scikit-learn's 1,797 digits as PNGs. Every third is a test image."""
    if all((folder / f"{split}.parquet").exists() for split in ("train", "test")):
        return folder
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = []
    for pixels in digits.images:
        Image.fromarray((pixels * 255 / 16).round().astype("u1")).save(png := io.BytesIO(), "PNG")
        images.append({"bytes": png.getvalue()})
    about = {"info": {"features": {"label": {"names": list("0123456789")}}}}
    table = pa.table(
        {"image": images, "label": digits.target}, metadata={"huggingface": json.dumps(about)}
    )
    is_test = np.arange(len(table)) % 3 == 2
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in ("train", ~is_test), ("test", is_test):
        partial_file = folder / f".{uuid.uuid4().hex}"
        pq.write_table(table.filter(rows), partial_file)
        partial_file.replace(folder / f"{split}.parquet")
    return folder


def _licensed(layout: str, folder: Path, progress: Progress) -> Path:
    if not folder.is_dir():
        raise UserError(
            f"ImageNet needs a licence, so it is never downloaded. Pass --imagenet FOLDER, or put "
            f"that folder at {folder}. It holds {layout}."
        )
    return folder


@dataclass(frozen=True)
class Entry:
    about: str
    fetch: Callable[[Path, Progress], Path]


CATALOG = {
    "cifar10": Entry(
        "CIFAR-10: 60,000 photographs at 32 px.",
        _hub(
            "uoft-cs/cifar10",
            "0b2714987fa478483af9968de7c934580d0bb9a2",
            "plain_text",
            train="8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883",
            test="841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de",
        ),
    ),
    "cifar100": Entry(
        "CIFAR-100. A sweep uses its 20 super-classes.",
        _hub(
            "uoft-cs/cifar100",
            "aadb3af77e9048adbea6b47c21a81e47dd092ae5",
            "cifar100",
            train="694865d6b990e234804f01268586c41e88bcbbb75e20858432c05ad4081aca23",
            test="98776c529bb146a9c791229df74a5cf076be9b43d82dbbd334b6a7788d73dc68",
        ),
    ),
    "digits": Entry("1,797 handwritten digits from scikit-learn. No download.", _digits),
    "imagenet30": Entry(
        "30 ImageNet classes, from your own copy (--imagenet).",
        partial(
            _licensed, "one_class_train/ and one_class_test/, or ImageNet-1k's train/ and val/"
        ),
    ),
}
