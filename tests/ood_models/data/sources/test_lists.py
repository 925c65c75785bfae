"""Lists of images, as spreadsheets and OpenOOD write them."""

import pytest

from ood_models.data.datasets import TEST, Source, open_dataset, open_images
from ood_models.data.sources.lists import list_table
from ood_models.errors import UserError
from samples import picture

NAMES = ["a 1.png", "sub/é,2.png", "c.png"]


@pytest.fixture
def listed(tmp_path):
    (tmp_path / "sub").mkdir()
    for seed, name in enumerate(NAMES):
        (tmp_path / name).write_bytes(picture(0, seed))

    def read(content):
        (file := tmp_path / "list.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return list_table(file).to_image_set()

    return read


@pytest.mark.parametrize(
    "content",
    [
        'path,label\na 1.png,x\n"sub/é,2.png",y\nc.png,x\n',
        "\ufeffPhotos, March;;\r\n\r\nNo; File Name ;Class\r\n"
        "1;a 1.png;x\r\n;;\r\n2;sub\\é,2.png;y \r\n3;c.png;x",
        "sep=\t\rlabel\tpath\rx\ta 1.png\ry\tsub/é,2.png\rx\tc.png\r\r",
    ],
)
def test_a_spreadsheets_list_reads_as_a_clean_one(listed, content):
    images = listed(content)
    assert list(images.encoded()) == [picture(0, seed) for seed in range(3)]
    assert (images.classes, list(images.labels)) == (("x", "y"), [0, 1, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path\nc.png".encode("utf-16"), "Save it as CSV in UTF-8"),
        ("photo,kind\nc.png,x", "line 1: .* column named path"),
        ("path,label\nc.png,x\na 1.png,", "line 3: it has no label"),
        ("path,label\nsub/é,2.png,y", "line 2: it has 3 cells"),
        ("path\nelsewhere.png", "Paths start there"),
        ("path\n", "lists no images"),
    ],
)
def test_a_doubtful_list_names_the_cause(listed, content, message):
    with pytest.raises(UserError, match=message):
        listed(content)


def test_groups_join_through_copies(listed, tmp_path):
    (tmp_path / "copy.png").write_bytes(picture(0, 0))
    groups = listed('path,group\na 1.png,p\ncopy.png,q\nc.png,q\n"sub/é,2.png",').groups
    assert groups[0] == groups[1] == groups[2] != groups[3]


def test_openoods_layout(tmp_path):
    lists, images = tmp_path / "benchmark_imglist/mini", tmp_path / "images_classic/mini"
    for folder in lists, images:
        folder.mkdir(parents=True)
    for seed in range(3):
        (images / f"a {seed}.png").write_bytes(picture(0, seed))
    for name, content in {
        "train_mini": "mini/a 0.png 10\nmini/a 1.png 2\n",
        "test_mini": "mini/a 1.png 2",
        "test_other": "mini/a 2.png -1\n",
    }.items():
        (lists / f"{name}.txt").write_text(content)
    assert open_dataset(Source.at(str(lists))).train.classes == ("2", "10")
    assert list(open_images(Source.at(str(lists / "test_other.txt")), TEST).encoded()) == [
        picture(0, 2)
    ]
