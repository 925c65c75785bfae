"""The built-in datasets, and how to fetch each into a folder that `datasets` can open."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import constants

from ood_models.data.decoding.decode import png
from ood_models.data.sources.downloads import Download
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

SVHN = Download(
    "http://ufldl.stanford.edu/housenumbers/test_32x32.mat",
    "test_32x32.mat",
    "md5:eb5a983be6a315427106f1b164d9cef3",
)
DROPBOX = "https://www.dropbox.com/s"
FOR_IMAGENET = "http://pages.cs.wisc.edu/~huangrui/imagenet_ood_dataset"


@dataclass(frozen=True)
class Entry:
    """A built-in dataset: a one-line description, and a function that puts it on disk."""

    about: str
    fetch: Callable[[Path, Progress], Path]


def _hub(about: str, repo: str, revision: str, config: str, **sha256: str) -> Entry:
    """A Hugging Face dataset of Parquet files. `sha256` has each split's checksum."""

    def fetch(folder: Path, progress: Progress) -> Path:
        for split, checksum in sha256.items():
            name = f"{split}-00000-of-00001.parquet"
            url = f"{constants.ENDPOINT}/datasets/{repo}/resolve/{revision}/{config}/{name}"
            Download(url, name, f"sha256:{checksum}").fetch(folder, progress)
        return folder

    return Entry(about, fetch)


def _archive(about: str, url: str, md5: str, inside: str) -> Entry:
    """A dataset that is the folder `inside` of an archive to download."""
    archive = Download(url, Path(urlsplit(url).path).name, f"md5:{md5}")
    return Entry(about, partial(archive.unpack, inside))


def _digits(folder: Path, progress: Progress) -> Path:
    """Write scikit-learn's 1,797 digits as Parquet files. Every third is a test image."""
    if not all((folder / f"{split}.parquet").exists() for split in ("train", "test")):
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = (digits.images * 255 / 16).round().astype("u1")
        is_test = np.arange(len(pixels)) % 3 == 2
        for split, rows in ("train", ~is_test), ("test", is_test):
            _write(folder / f"{split}.parquet", pixels[rows], digits.target[rows])
    return folder


def _svhn(folder: Path, progress: Progress) -> Path:
    """Download SVHN's test set and convert it to Parquet."""
    if not (folder / "test.parquet").exists():
        from scipy.io import loadmat

        arrays = loadmat(SVHN.fetch(folder, progress))
        _write(folder / "test.parquet", np.moveaxis(arrays["X"], 3, 0), arrays["y"].ravel() % 10)
    return folder


def _write(path: Path, pixels: np.ndarray, labels: np.ndarray) -> None:
    """Atomically write (N, height, width[, 3]) uint8 pixels and (N,) labels to a Parquet file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex}")
    pq.write_table(pa.table({"image": list(map(png, pixels)), "label": labels}), unfinished)
    unfinished.replace(path)


def _local_copy(layout: str, folder: Path, progress: Progress) -> Path:
    """Return the folder of the user's ImageNet copy, or raise with the `layout` it needs."""
    if not folder.is_dir():
        raise UserError(
            f"ImageNet needs a licence, so it is never downloaded. Pass --imagenet FOLDER, or put "
            f"that folder at {folder}. It holds {layout}."
        )
    return folder


CATALOG = {
    "cifar10": _hub(
        "CIFAR-10: 60,000 photographs at 32 px.",
        "uoft-cs/cifar10",
        "0b2714987fa478483af9968de7c934580d0bb9a2",
        "plain_text",
        train="8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883",
        test="841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de",
    ),
    "cifar100": _hub(
        "CIFAR-100. A sweep uses its 20 super-classes.",
        "uoft-cs/cifar100",
        "aadb3af77e9048adbea6b47c21a81e47dd092ae5",
        "cifar100",
        train="694865d6b990e234804f01268586c41e88bcbbb75e20858432c05ad4081aca23",
        test="98776c529bb146a9c791229df74a5cf076be9b43d82dbbd334b6a7788d73dc68",
    ),
    "digits": Entry("1,797 handwritten digits from scikit-learn. No download.", _digits),
    "imagenet30": Entry(
        "30 ImageNet classes, from your own copy (--imagenet).",
        partial(
            _local_copy, "one_class_train/ and one_class_test/, or ImageNet-1k's train/ and val/"
        ),
    ),
    "imagenet": Entry(
        "ImageNet-1k, from your own copy (--imagenet).",
        partial(_local_copy, "train/<class>/ and val/<class>/"),
    ),
    "svhn": Entry("OOD: 26,032 house numbers.", _svhn),
    "textures": _archive(
        "OOD: 5,640 textures (DTD).",
        "https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz",
        "fff73e5086ae6bdbea199a49dfb8a4c1",
        "dtd/images",
    ),
    "places365": _archive(
        "OOD: 36,500 scenes.",
        "http://data.csail.mit.edu/places/places365/val_256.tar",
        "e27b17d8d44f4af9a78502beb927f808",
        "val_256",
    ),
    "lsun-c": _archive(
        "OOD: 10,000 cropped scenes.",
        f"{DROPBOX}/raw/fhtsw1m3qxlwj6h/LSUN.tar.gz",
        "458a0a0ab8e5f1cb4516d7400568e460",
        "LSUN/test",
    ),
    "lsun-r": _archive(
        "OOD: 10,000 resized scenes.",
        f"{DROPBOX}/raw/moqh2wh8696c3yl/LSUN_resize.tar.gz",
        "278b7b31c8cb7e804a1465a8ce03a2dc",
        "LSUN_resize/LSUN_resize",
    ),
    "isun": _archive(
        "OOD: 8,925 scenes.",
        f"{DROPBOX}/ssz7qxfqae0cca5/iSUN.tar.gz?dl=1",
        "be77b0f2c26fda898afac5f99645ee70",
        "iSUN/iSUN_patches",
    ),
    "tiny-imagenet": _archive(
        "OOD: 10,000 ImageNet photographs at 64 px.",
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "90528d7ca1a48142e341f4ef8d21d0de",
        "tiny-imagenet-200/val/images",
    ),
    "inaturalist": _archive(
        "OOD: 10,000 plants that ImageNet lacks.",
        f"{FOR_IMAGENET}/iNaturalist.tar.gz",
        "5be6ea8aa027d7b631916427b32cb335",
        "iNaturalist/images",
    ),
    "sun": _archive(
        "OOD: 10,000 SUN scenes that ImageNet lacks.",
        f"{FOR_IMAGENET}/SUN.tar.gz",
        "8469c3ada62211477954ec1be53b12d0",
        "SUN",
    ),
    "places": _archive(
        "OOD: 10,000 Places scenes that ImageNet lacks.",
        f"{FOR_IMAGENET}/Places.tar.gz",
        "b5cb5eba2754ae2a28beea8718db699a",
        "Places/images",
    ),
}

_FAR_FROM_CIFAR = ("textures", "svhn", "lsun-c", "lsun-r", "isun", "places365")
SUITES = {
    "cifar10": {"near": ("cifar100", "tiny-imagenet"), "far": _FAR_FROM_CIFAR},
    "cifar100": {"near": ("cifar10", "tiny-imagenet"), "far": _FAR_FROM_CIFAR},
    "imagenet": {"near": ("inaturalist",), "far": ("sun", "places", "textures")},
}
"""The DML paper's OOD sets for each ID set."""
