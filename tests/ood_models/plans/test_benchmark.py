"""What a benchmark will do, and what it refuses before any work starts."""

from functools import partial

import pytest

from mood.flows.parameters import resolve
from ood_models.data.datasets import locate
from ood_models.data.imageset import ImageSet
from ood_models.data.sources.known_datasets import CIFAR10
from ood_models.errors import UserError
from ood_models.inference.runtime import Hardware, Runtime
from ood_models.plans.base import Environment
from ood_models.plans.benchmark import plan_benchmark
from ood_models.settings import BenchmarkSettings
from samples import class_folders, flat_folder

TWO_CORES = Hardware(Runtime("cpu", "float32"), 2, 0)


@pytest.fixture
def plan(tmp_path, store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "cifar10")
    for name in ("cifar100", "textures32", "mine"):
        flat_folder(tmp_path / name, 3, 4)

    def make(**given):
        settings = resolve(
            BenchmarkSettings, {"dataset": "./cifar10", "ood": "mine", "preset": "tiny"} | given
        )
        here = Environment(TWO_CORES, store, partial(locate, downloads=tmp_path))
        return plan_benchmark(settings, here.find(settings.dataset), here)

    return make


def test_ood_sets_are_near_or_far_by_the_suite_or_by_the_users_word(plan, tmp_path):
    assert plan(ood="./cifar100").distance == {"cifar100": None}  # It is only named like CIFAR-10.
    for number, name in enumerate(CIFAR10):
        for split in ("train", "test"):
            flat_folder(tmp_path / "any" / split / name, 0, 4, first=100 * number + 9 * len(split))
    found = plan(dataset="any", ood=["./cifar100", "textures32", "mine"]).distance
    assert found == {"cifar100": "near", "textures32": "far", "mine": None}
    assert plan(ood="near=mine").distance == {"mine": "near"}


def test_no_stage_sees_an_image_that_calibrates_or_tests(plan, tmp_path):
    for number, file in enumerate(tmp_path.glob("cifar10/*/*/*")):
        (tmp_path / f"mine/copy{number}.png").write_bytes(file.read_bytes())
    found = plan(stages="pretrain", pretrain_data="mine", ood="textures32", seed=[0, 1])
    for start in found.starts.values():
        earlier, last = (ImageSet.load(each.train) for each in (start.pretrain, start.images))
        assert set(earlier.digests) <= set(last.digests)
    first, second = found.starts.values()
    assert first.images.held_out != second.images.held_out
    assert first.network.fingerprint != second.network.fingerprint


def test_a_name_chooses_neither_network_nor_schedule(plan, tmp_path):
    (tmp_path / "cifar10").rename(tmp_path / "imagenette")
    found = plan(dataset="imagenette", method="dml", preset="default")
    assert (found.network.name, found.recipes["cross-entropy"].epochs) == ("wrn-40-2", 200)


def test_imagenet_labels_in_an_ood_set_are_a_marked_leak(plan, tmp_path):
    flat_folder(tmp_path / "other/n01440764", 3, 2)
    flat_folder(tmp_path / "other/n02102040", 3, 2, first=0)
    given = {"backbone": "resnet18.a1_in1k", "preset": "default", "finetune": False}
    assert not plan(**given).notes
    assert "include the classes of other" in plan(**given, ood="other").notes[0]


def test_id_classes_among_the_ood_images_are_left_out(plan, tmp_path):
    flat_folder(tmp_path / "other/red", 0, 2)
    flat_folder(tmp_path / "other/yellow", 3, 3)
    found = plan(ood="other")
    assert (
        len(ImageSet.load(found.images.tests["other"])),
        "left out as ID classes: red" in found.notes[0],
    ) == (3, True)


def test_methods_and_studies_are_arms_of_one_flow(plan):
    both = plan(method=["dml-plus", "dml"], detector=["dml-plus", "msp"])
    assert [arm.detectors for arm in both.arms] == [("dml-plus", "msp"), ("msp",)]
    table = {(r.loss, r.options.head) for r in plan(method="loss-study").recipes.values()}
    assert len(table) == 6
    assert {r.values().get("gamma", 2) for r in plan(method="collapse-study").recipes.values()} == {
        1,
        2,
        3,
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"workers": 3}, "this machine has 2"),
        ({"finetune": False, "detector": "msp"}, "needs a classifier"),
        ({"detector": "dml-plus"}, "needs two networks"),
        ({"method": "dml", "stages": "pretrain"}, "needs a ViT"),
        ({"stages": "pretrain:epoch=3"}, "Did you mean 'epochs'"),
        ({"dataset": "digits", "ood": []}, "no usual OOD sets"),
        ({"arch": "wrn-11-1"}, "depth is 10, 16"),
        ({"arch": "resnet18", "checkpoint": "x.pth"}, "--image-size, --mean, --std, --class-order"),
        ({"lr": -1}, "lr must be above 0"),
    ],
)
def test_a_mistake_is_named(plan, given, message):
    with pytest.raises(UserError, match=message):
        plan(**given)


def test_a_network_that_learns_the_classes_has_its_own_default_detector(plan):
    arms = plan(each_stage=True).arms
    assert [arm.detectors[0] for arm in arms] == ["relative-tight", "relative-local"]
