import os
import unicodedata

import numpy as np
import pytest

from ood_models.data.datasets import locate, open_dataset
from ood_models.data.imageset import ImageSet
from ood_models.data.sources.catalog import IMAGENET30
from ood_models.errors import UserError
from samples import SHARED, class_folders, needs_real_data, picture, write_parquet


def load(folder, superclasses=None):
    return open_dataset(locate(str(folder), folder), superclasses)


def label_names(images):
    return [images.classes[label] for label in images.labels]


def test_a_lived_in_folder_lists_the_same_images_as_a_clean_one(tmp_path):
    clean = load(class_folders(tmp_path / "clean")).train
    root = class_folders(tmp_path / "lived in [1]")
    red = root / "train/red"
    for junk in (".DS_Store", "._0001.png", "Thumbs.db", "notes.txt", "../README.md"):
        (red / junk).write_text("junk")
    (root / "train/__MACOSX").mkdir()
    (red / "0001.png").rename(red / "0001.PNG")
    (red / "0002.png").rename(red / "0002")
    (red / "0003.png").rename(red / os.fsdecode(b"0003 \xe9.jpg"))
    (red / "loop").symlink_to(red)
    (red / "up").symlink_to(root)
    (root / "test").rename(root / "Val")
    found = load(root).train
    assert found.fingerprint == clean.fingerprint
    assert ImageSet.load(found.save(str(tmp_path / "store"))).fingerprint == clean.fingerprint


def test_class_names_are_any_text_and_match_across_systems(tmp_path):
    root = class_folders(tmp_path, ("café", "<b>x, y", "猫"), 2, 2)
    (root / "test/café").rename(root / "test" / unicodedata.normalize("NFD", "café"))
    data = load(root)
    assert set(data.train.classes) == set(data.test.classes) == {"café", "<b>x, y", "猫"}


def test_parquet_shards_match_classes_by_name_and_stream_the_chosen_rows(tmp_path):
    images = [picture(0, seed, 2) for seed in range(600)]
    for part, names in enumerate((["a", "b"], ["b", "a"])):
        path = tmp_path / f"data/train-0000{part}-of-00002.parquet"
        write_parquet(path, images[300 * part :][:300], {"label": names}, label=[0, 0, 1] * 100)
    write_parquet(tmp_path / "data/validation-00000.parquet", images[:2], label=["b", "a"])
    data = load(tmp_path)
    assert label_names(data.train) == list("aab" * 100 + "bba" * 100)
    assert label_names(data.test) == ["b", "a"]
    rows = np.array([0, 255, 256, 299, 300, 599])
    assert list(data.train.take(rows).encoded()) == [images[row] for row in rows]
    assert list(data.train.first_per_class(2).encoded()) == [images[row] for row in (0, 1, 2, 5)]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"label": [0, -1]}, "row 1 has label -1"),
        ({"label": [0, None]}, "row 1 has no label"),
        ({"kind": [0, 1]}, "Its columns are: img, kind"),
    ],
)
def test_bad_labels_are_named(tmp_path, labels, message):
    for split in ("train", "test"):
        write_parquet(tmp_path / f"{split}.parquet", [b"1", b"2"], {"label": ["a", "b"]}, **labels)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_layout_mistakes_are_named(tmp_path):
    with pytest.raises(UserError, match="Did you mean 'cifar100'"):
        locate("cifar1000", tmp_path)
    with pytest.raises(UserError, match="has no train data"):
        load(tmp_path)
    (class_folders(tmp_path, train=1, test=1) / "train/loose.png").write_bytes(picture(0, 0))
    with pytest.raises(UserError, match=r"loose\.png is in no class folder"):
        load(tmp_path)
    (tmp_path / "train.parquet").write_text("<html>")
    with pytest.raises(UserError, match="not a readable Parquet"):
        load(tmp_path)


def test_digits_need_no_download(tmp_path):
    data = open_dataset(locate("digits", tmp_path))
    assert (len(data.train), len(data.test), len(data.train.classes)) == (1198, 599, 10)


def test_imagenet30_is_cut_from_the_users_imagenet(tmp_path):
    with pytest.raises(UserError, match="--imagenet FOLDER"):
        locate("imagenet30", tmp_path)
    for split in ("train", "val"):
        for wnid in (*IMAGENET30.values(), "n00000001"):
            (tmp_path / split / wnid).mkdir(parents=True)
            (tmp_path / split / wnid / "a.JPEG").write_bytes(picture(0, 0))
    data = open_dataset(locate("imagenet30", tmp_path, imagenet=str(tmp_path)))
    assert data.is_imagenet30
    assert label_names(data.test) == list(IMAGENET30)


@needs_real_data
def test_the_two_cifar100_groupings():
    fine = load(SHARED / "cifar100").test.labels
    standard, csi = (load(SHARED / "cifar100", name).test.labels for name in ("standard", "csi"))
    assert [set(fine[standard == g]) for g in (0, 5)] == [{4, 30, 55, 72, 95}, {22, 39, 40, 86, 87}]
    assert [set(fine[csi == g]) for g in (0, 5)] == [{4, 31, 55, 72, 95}, {22, 25, 40, 86, 87}]
    assert len(set(fine[standard != csi])) == 15
