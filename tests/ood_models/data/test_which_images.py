"""Which files and columns are the images, and which of those given as OOD are normal."""

import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ood_models.data.datasets import (
    TEST,
    TRAIN,
    Source,
    open_dataset,
    open_images,
    read_path,
)
from ood_models.data.imageset import ImageSet
from ood_models.data.sources.catalog import IMAGENET30
from ood_models.data.sources.folders import file_set
from ood_models.data.sources.verdicts import split_ood_and_normal
from ood_models.errors import UserError
from samples import SHARED, encode, needs_real_data, picture, write_parquet

PHOTO, MASK = picture(0, 0), encode(np.eye(32, dtype=np.uint8) * 255)


def make(root, names, content=PHOTO):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return Source.at(str(root))


def names(images, root):
    return sorted(Path(images.files[s]).relative_to(root).as_posix() for s in images.sources)


@pytest.mark.parametrize(
    ("photos", "masks", "content"),
    [
        (["crack/1.png"], ["ground_truth/crack/7.png"], PHOTO),
        (["images/1.png"], ["masks/1.png"], PHOTO),
        (["1.jpg", "2.jpg"], ["1_mask.png"], PHOTO),
        (["a/1_rgb.png"], ["a/1_gt.png", "a/mask-2.png"], MASK),
        (["Data/Images/1.jpg"], ["Data/Masks/Anomaly/9.png"], MASK),
        (["JPEGImages/1.jpg"], ["SegmentationClass/1.png"], MASK),
        (["mask/1.png", "no_mask/1.png"], [], None),
        (["hats/1.png", "masks/1.png"], [], None),
        (["ann.jpg", "ann_mask.jpg", "bob_with_mask.png"], [], None),
    ],
    ids=range(9),
)
def test_masks_are_passed_over_and_face_masks_are_not(tmp_path, photos, masks, content):
    make(tmp_path, masks, content)
    source = make(tmp_path, photos)
    for images in open_images(source, TEST), read_path(tmp_path):
        assert names(images, tmp_path) == photos
        assert 0 not in images.counts().values()
        assert [f"over {len(masks)} file" in note for note in images.notes] == [True] * bool(masks)


def test_masks_are_read_when_named(tmp_path):
    make(tmp_path, ["1.png"])
    make(tmp_path, ["1_mask.png", "ground_truth/1_mask.png"], MASK)
    for name in ("1_mask.png", "ground_truth"):
        assert list(read_path(tmp_path / name).encoded()) == [MASK]


def test_dicom_of_any_name_is_listed_and_other_files_are_counted(tmp_path, store):
    make(tmp_path / "in", ["a.dicom", "b.IMA", "c", "1.2.840.1"], bytes(128) + b"DICM")
    source = make(tmp_path / "in", ["notes.txt", "sub/clip.mp4", ".DS_Store"], b"text")
    for images in read_path(source.path), open_images(source, TRAIN):
        assert names(images, source.path) == ["1.2.840.1", "a.dicom", "b.IMA", "c"]
        (note,) = images.take(np.array([0])).notes
        assert "2 files" in note and "notes.txt, sub/clip.mp4" in note
    assert ImageSet.load(images.save(store)).notes == ()


def test_a_name_with_decomposed_accents_stays_as_given(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café/é.png")
    images = open_images(make(tmp_path, [decomposed]), TRAIN)
    assert (images.ids[0], images.classes) == (f"{tmp_path.name}/{decomposed}", ("café",))
    assert read_path(tmp_path).ids.tolist() == [str(tmp_path / decomposed)]
    (tmp_path / "list.csv").write_text("path\ncafé/é.png", encoding="utf-8")
    listed = read_path(tmp_path / "list.csv")
    assert (listed.ids[0], list(listed.encoded())) == ("café/é.png", [PHOTO])


def held(data=None, path=None):
    return pa.array([{"bytes": data, "path": path}], pa.struct({"bytes": "binary", "path": "str"}))


@pytest.mark.parametrize(
    "columns",
    [
        {"mask": held(MASK), "image": held(PHOTO), "label": [0]},
        {"label": held(MASK), "pixel_values": held(PHOTO)},
        {"edited": held(MASK), "Image": [PHOTO]},
        {"sha256": [b"1"], "data": [PHOTO]},
        {"image": held(path="photos/a.png")},
        {"image": [{"path": "a.png"}]},
        {"mask": held(MASK), "image_path": ["photos/a.png"]},
    ],
)
def test_the_column_of_images_is_found_and_its_paths_are_followed(tmp_path, columns):
    make(tmp_path, ["photos/a.png", "data/a.png"])
    pq.write_table(pa.table(columns), file := tmp_path / "data/set.parquet")
    assert list(read_path(file).encoded()) == [PHOTO]


def test_a_tie_between_columns_is_refused_and_a_missing_file_is_named(tmp_path):
    pq.write_table(pa.table({"left": held(PHOTO), "right": held(PHOTO)}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="several columns of images: left, right"):
        read_path(tmp_path / "a.parquet")
    pq.write_table(pa.table({"image": held(path="gone.png")}), tmp_path / "b.parquet")
    assert "names gone.png" in str(next(read_path(tmp_path / "b.parquet").encoded()))


@pytest.mark.parametrize("form", ["numbers", "names", "wnids", "paths"])
def test_imagenet30_is_cut_from_parquet(tmp_path, form):
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    wnids, numbers = info.label_names(), list(range(1000))
    known = {"names": {"label": info.label_descriptions()}} if form == "names" else {}
    for split in ("train", "validation"):
        path = tmp_path / f"data/{split}-00000-of-00001.parquet"
        labels = wnids if form == "wnids" else numbers
        write_parquet(path, [wnid.encode() for wnid in wnids], label=labels, **known)
        if form == "paths":
            images = [{"bytes": w.encode(), "path": f"val_1_{w}.JPEG"} for w in wnids]
            pq.write_table(pa.table({"image": images, "label": numbers[::-1]}), path)
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", [b""], label=[-1], **known)
    data = open_dataset(Source("imagenet30", tmp_path))
    assert data.is_imagenet30
    for images in data.train, data.test:
        found = zip(images.labels, images.encoded(), strict=True)
        assert {images.classes[label]: wnid.decode() for label, wnid in found} == IMAGENET30
        assert len(images) == 30


@pytest.mark.parametrize(
    ("trained", "given", "normal"),
    [
        (["good"], ["broken", "Good"], ["Good"]),
        (["photos"], ["crack", "OK"], ["OK"]),
        (["cat", "train"], ["CAT", "good", "train", "whale"], ["CAT", "train"]),
        (["cat", "dog"], ["cat"], ["cat"]),
        (["bottle", "screw"], ["bottle/broken", "bottle/good"], ["bottle/good"]),
        (["train"], ["train", "whale"], []),
        (["images"], ["images", "more"], []),
        (["bottles"], ["bottles"], []),
        (["good"], ["good"], []),
        (list("012"), list("012"), []),
    ],
)
def test_normal_classes_among_ood_images(trained, given, normal):
    images = file_set(given, given, np.arange(len(given)), given)
    ood, found = split_ood_and_normal(images, trained)
    assert (list(found.ids), list(ood.ids)) == (normal, [n for n in given if n not in normal])


def test_numbers_match_within_one_dataset():
    images = file_set(["a", "b"], ["a", "b"], np.arange(2), ["0", "1"])
    assert list(split_ood_and_normal(images, ["0"], same_dataset=True)[1].ids) == ["a"]


@pytest.mark.parametrize(
    ("good", "other"),
    [
        (["good/1.png"], ["1.png", "dent/1.png"]),
        (["Data/Images/Normal/1.png"], ["Data/Images/Anomaly/1.png"]),
        (["a/ok/1.png", "b/ok/1.png"], ["a/dent/1.png", "b/ng/1.png"]),
    ],
)
def test_a_normal_folder_counts_at_any_depth(tmp_path, good, other):
    ood, normal = split_ood_and_normal(open_images(make(tmp_path, good + other), TEST), ["photos"])
    assert (names(normal, tmp_path), names(ood, tmp_path)) == (good, other)


@needs_real_data
def test_the_bottles_good_test_images_are_normal():
    bottle = SHARED / "inspection/bottle"
    train = open_images(Source.at(str(bottle)), TRAIN)
    parts = split_ood_and_normal(open_images(Source.at(str(bottle / "test")), TEST), train.classes)
    assert (len(train), *map(len, parts), len(read_path(bottle))) == (209, 63, 20, 292)
