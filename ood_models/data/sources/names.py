"""Interpreting the names of folders, files, columns and classes."""

import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

SPLITS = {
    "train": ("train", "training", "trn", "trainval"),
    "test": ("test", "testing", "tst", "holdout", "heldout"),
    "val": ("val", "validation", "valid", "validate", "dev", "development", "eval", "evaluation"),
}
IMAGES = ("image", "images", "img", "imgs", "photo", "photos", "picture", "pictures", "jpegimages")
# Words that may stand beside a split's name and add nothing to it.
FILLER = (*IMAGES, "set", "data", "dataset", "split", "list", "files", "samples")
# Class names that do not say what the images show.
GENERIC = (*FILLER, "all", "unknown", "unlabeled", "unlabelled", "other", "true", "false")
NORMAL = ("good", "ok", "normal", "nominal", "nodefect", "nondefective", "defectfree", "inlier")
ANOMALOUS = (
    *("anomaly", "anomalies", "anomalous", "abnormal", "ood", "outlier", "outliers"),
    *("defect", "defects", "defective", "faulty", "bad", "ng", "nok", "notok", "notgood"),
)
MASKS = (
    *("mask", "masks", "gt", "groundtruth", "truth", "seg", "segmentation", "segmentations"),
    *("label", "labels", "annotation", "annotations", "trimap", "trimaps"),
)

_SPLIT_OF = {
    word + filler: split
    for split, spellings in SPLITS.items()
    for word in spellings
    for filler in ("", *FILLER)
}


def path_text(name: str | Path) -> str:
    """A file name as it was given, with any bytes that are not UTF-8 escaped."""
    return os.fsencode(name).decode(errors="backslashreplace")


def class_name(name: str | Path) -> str:
    """A name with its accents composed, so that it is the same whichever system wrote it."""
    return unicodedata.normalize("NFC", path_text(name))


def words(name: str) -> list[str]:
    """A name's words in lower case: `segTrain_2017` gives seg, train and 2017."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def name_key(name: str) -> str:
    """A name without case, spaces or punctuation: `Group ID` and `group_id` are `groupid`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def is_generic(name: str) -> bool:
    """Whether a class's name says nothing of its images, as `images`, `7` and `class_2`."""
    return all(word.isdecimal() or word in (*GENERIC, "class") for word in words(name))


class Mark(NamedTuple):
    """The split that a name mentions, and what else the name says."""

    split: str  # train, test or val
    rest: str  # The other words, without numbers and filler: `seg` of `seg_train_images`.
    leads: bool  # Whether the name starts with it.


def split_mark(name: str) -> Mark | None:
    """The split that a name mentions, or None if it has none, or both train and test.

    Only the names beside it can tell a split, `seg_train`, from a class, `bullet_train`.
    """
    parts = words(re.sub(r"(?i)(hold|held)[\s_-]?out", "holdout", name))
    found = [_SPLIT_OF[word] for word in parts if word in _SPLIT_OF]
    if not found or {"train", "test"} <= set(found):
        return None
    rest = (w for w in parts if not (w in _SPLIT_OF or w in FILLER or w.isdecimal()))
    return Mark(found[0], "_".join(rest), parts[0] in _SPLIT_OF)
