"""Splits, however people mark them: by folders, by files or by columns."""

import pytest

from ood_models.data.datasets import TEST, TRAIN, Source, open_dataset, open_images, read_path
from ood_models.errors import UserError
from samples import picture, write_parquet


def make(root, *names):
    """An image at each name, or `0.png` in it if it is a folder."""
    for seed, name in enumerate(names):
        path = root / name if "." in name else root / name / "0.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(0, seed, 8))
    return Source.at(str(root))


def files(images, root):
    return [images.files[s].removeprefix(f"{root}/").removesuffix("/0.png") for s in images.sources]


def classes(images):
    return [images.classes[label] for label in images.labels]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training/{}", "Testing/{}"),
        ("train2017/{}", "val2017/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("train_set/{}", "dev_set/{}"),
        ("trainset/{}", "eval/{}"),
        ("Train Images/{}", "Hold-out/{}"),
        ("one_class_train/{}", "one_class_test/{}"),
        ("ILSVRC2012_img_train/{}", "ILSVRC2012_img_val/{}"),
        ("{}/train", "{}/Test"),
        ("train_{}", "test_{}"),
        ("archive/data/train/{}", "archive/data/valid/{}"),
        ("images/train/{}", "images/val/{}"),
    ],
)
def test_folders_name_the_splits(tmp_path, train, test):
    names = [[form.format(name) for name in ("cat", "dog")] for form in (train, test)]
    data = open_dataset(source := make(tmp_path, *names[0], *names[1]))
    assert [files(data.train, tmp_path), files(data.test, tmp_path)] == names
    assert classes(data.train) == classes(data.test) == ["cat", "dog"]
    assert files(open_images(source, TRAIN), tmp_path) == names[0]


@pytest.mark.parametrize(
    "names",
    [
        ("apple", "train", "whale"),
        ("bullet_train", "test_tube"),
        ("bullet_train", "cat", "test_tube", "train", "train_station"),
        ("bullet_train", "freight_train"),
        ("invalid", "valid"),
        ("a/x", "b/x", "c/x", "d/x", "e/x", "train/x"),
        ("animals/cat", "vehicles/bus", "vehicles/train"),
    ],
)
def test_a_class_is_not_taken_for_a_split(tmp_path, names):
    source = make(tmp_path, *names)
    assert [files(open_images(source, s), tmp_path) for s in (TRAIN, TEST)] == [list(names)] * 2


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("train", "defects", "unlabeled"), ["train"]),
        (("train/a", "more/a"), ["train/a"]),
        (("normal_train", "mixed_test"), ["normal_train"]),
        (("train_1.png", "test_1.png"), ["train_1.png"]),
        (("train_images", "train_masks", "test_images"), ["train_images"]),
    ],
)
def test_only_the_training_images_are_taken(tmp_path, names, expected):
    assert files(open_images(make(tmp_path, *names), TRAIN), tmp_path) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("car", "train"), "may be a split, or a class like car"),
        (("train2014/a", "train2017/a", "val2017/a"), "train2014, train2017"),
        (("cat/train", "cat/test", "dog"), "cat is divided into splits, and other images"),
        (("Testing/a",), "has no train data"),
    ],
)
def test_an_ambiguous_layout_names_the_cause(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        open_images(make(tmp_path, *names), TRAIN)


def test_a_link_that_loops_hides_no_split(tmp_path):
    source = make(tmp_path, "train/a", "test/a")
    (tmp_path / "loop").symlink_to("loop")
    assert files(open_images(source, TRAIN), tmp_path) == ["train/a"]


@pytest.fixture(params=["csv", "parquet"])
def table(request, tmp_path):
    """Writes the columns beside one of images, and returns the table as a source."""

    def write(name="table", **columns):
        count, path = len(next(iter(columns.values()))), tmp_path / f"{name}.{request.param}"
        if request.param == "parquet":
            write_parquet(path, [picture(0, seed, 8) for seed in range(count)], **columns)
        else:
            make(tmp_path, *(names := [f"{seed}.png" for seed in range(count)]))
            rows = [("path", *columns), *zip(names, *columns.values(), strict=True)]
            lines = (",".join("" if c is None else str(c) for c in row) for row in rows)
            path.write_text("\n".join(lines))
        return Source.at(str(path))

    return write


def rows(images):
    known = [picture(0, seed, 8) for seed in range(6)]
    return [known.index(data) for data in images.encoded()]


@pytest.mark.parametrize(
    "marks",
    [
        {"split": ["train", "test", "train"]},
        {"Set": ["Train", "VALID", "training"]},
        {"split": ["ｔｒａｉｎ", "test", "train"]},
        {"Data Split": ["train", "dev", "train"]},
        {"whatever": ["Training", "PublicTest", "Training"]},
        {"partition": ["trainval", "eval", "train"]},
        {"is_train": [True, False, True]},
        {"is_test": [0, 1, 0]},
        {"is_valid": ["no", "yes", "no"]},
        {"train": [1, 0, 1], "test": [0, 1, 0]},
    ],
)
def test_a_column_marks_the_splits(table, marks):
    source = table(label=["a", "b", "train"], **marks)
    data = open_dataset(source)
    assert (rows(data.train), data.train.classes, rows(data.test)) == ([0, 2], ("a", "train"), [1])
    train = open_images(source, TRAIN)
    assert (rows(train), len(train.notes)) == ([0, 2], 1)
    assert "The other 1 are marked" in train.notes[0]
    assert rows(read_path(source.path)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"split": [0, 1]}, "marked 0, 1"),
        ({"split": [None, "test"]}, "marked blank, test"),
        ({"a": ["train", "test"], "b": ["test", "train"]}, "different splits in a, b"),
    ],
)
def test_doubtful_marks_stop_a_fit_and_not_scoring(table, marks, message):
    source = table(**marks)
    with pytest.raises(UserError, match=message):
        open_images(source, TRAIN)
    assert rows(read_path(source.path)) == [0, 1]


@pytest.mark.parametrize("names", [("train", "test"), ("x_train", "x_val"), ("Training", "dev")])
def test_files_name_the_splits(table, tmp_path, names):
    table(names[0], label=["a", "b", "a"])
    table(names[1], label=["b"])
    (tmp_path / "train_log.txt").write_text("epoch 1\n")
    data = open_dataset(Source.at(str(tmp_path)))
    assert (classes(data.train), classes(data.test)) == (["a", "b", "a"], ["b"])


def test_a_table_in_the_folder_divides_it(table, tmp_path):
    table("metadata", split=["test", "train"])
    assert rows(open_images(Source.at(str(tmp_path)), TRAIN)) == [1]


def test_a_table_labels_the_flat_folder_beside_it(tmp_path):
    source = make(tmp_path, "train/a.png", "train/b.png", "test/c.png")
    (tmp_path / "train.csv").write_text("image_name,target\na.png,good\nb.png,defect\n")
    assert files(open_images(source, TRAIN), tmp_path) == ["train/a.png"]


@pytest.mark.parametrize("name", ["group_id", "Group ID", "groups"])
@pytest.mark.parametrize("label", ["labels", "class_name", "Category"])
def test_columns_are_known_in_any_spelling_and_the_rest_are_named(table, name, label):
    columns = {name: [7, 7, 8], label: ["x", "y", "x"], "set": ["summer"] * 3, "by": list("abc")}
    images = open_images(table(**columns), TRAIN)
    assert classes(images) == ["x", "y", "x"]
    assert images.groups[0] == images.groups[1] != images.groups[2]
    assert "are not used: set, by." in images.notes[0]


@pytest.mark.parametrize(
    "verdicts",
    [
        {"label": ["normal", "anomaly", "normal", "anomaly"]},
        {"is_defect": [0, 1, 0, 1]},
        {"label": ["nut"] * 4, "status": ["OK", "NG", "OK", "NG"]},
    ],
)
def test_anomalous_training_rows_are_not_normal(table, verdicts):
    source = table(split=["train", "train", "test", "test"], **verdicts)
    train = open_images(source, TRAIN)
    assert (rows(train), len(train.classes)) == ([0], 1)
    assert "1 images labelled anomaly are left out" in train.notes[-1]
    assert classes(open_images(source, TEST)) == [train.classes[0], "anomaly"]
    assert rows(open_images(source, TRAIN, keep_anomalous=True)) == [0, 1]


def test_visas_list_is_read_where_it_lies(tmp_path):
    make(tmp_path, "pcb/Normal", "pcb/Anomaly", "pcb/Masks")
    (listed := tmp_path / "split_csv/1cls.csv").parent.mkdir()
    listed.write_text(
        "object,split,label,image,mask\npcb,train,normal,pcb/Normal/0.png,\n"
        "pcb,test,anomaly,pcb/Anomaly/0.png,pcb/Masks/0.png\n"
    )
    data = open_dataset(Source.at(str(listed)))
    assert files(data.train, tmp_path) + files(data.test, tmp_path) == ["pcb/Normal", "pcb/Anomaly"]


@pytest.mark.parametrize("test", ["test", "test/images", "test/unknown"])
def test_a_labelled_val_wins_over_an_unlabelled_test_folder(tmp_path, test):
    data = open_dataset(make(tmp_path, "train/a", "train/b", "val/a", "val/b", test))
    assert files(data.test, tmp_path) == ["val/a", "val/b"]


@pytest.mark.parametrize("none", [None, -1])
def test_a_labelled_val_wins_over_unlabelled_test_rows(table, tmp_path, none):
    marked = table(split=["train", "test", "val"], label=[0, none, 0])
    assert rows(open_dataset(marked).test) == [2]
    marked.path.unlink()
    for name, labels in {"train": [0, 1], "test": [none] * 3, "validation": [1, 0]}.items():
        table(name, label=labels)
    assert classes(open_dataset(Source.at(str(tmp_path))).test) == ["1", "0"]
