import pytest

from ood_models.data.datasets import Source
from ood_models.data.imageset import ImageSet
from ood_models.data.sources.catalog import IMAGENET30
from ood_models.errors import UserError
from ood_models.inference.runtime import Hardware
from ood_models.plans.base import Environment
from ood_models.plans.sweep import plan_sweep
from ood_models.settings import DEFAULT_BACKBONE, SweepSettings
from samples import class_folders, picture, write_parquet


@pytest.fixture
def plan(tmp_path, backbone):
    def make(**settings):
        settings = {"backbone": str(backbone)} | settings
        here = Environment(Hardware.here(), str(tmp_path / ".store"))
        return plan_sweep(SweepSettings.of(**settings), Source("data", tmp_path), here)

    return make


def test_chosen_classes_are_fitted_and_every_class_is_tested(tmp_path, plan):
    class_folders(tmp_path, ("a", "b", "a,b"))
    found = plan(classes=("b,a",), train_per_class=20, test_per_class=4)
    assert ImageSet.load(found.images.train).counts() == {"a": 20, "b": 20, "a,b": 0}
    assert ImageSet.load(found.images.tests["id"]).counts() == {"a": 4, "b": 4, "a,b": 4}
    assert plan(classes=("a,b",)).classes == ("a,b",)


def test_a_class_of_too_few_distinct_images_is_named(tmp_path, plan):
    class_folders(tmp_path, train=30)
    for name, copies in ("red", 11), ("green", 12):
        for seed in range(1, copies + 1):
            (tmp_path / f"train/{name}/{seed:04}.png").write_bytes(
                picture(0, 0 if name == "red" else 99)
            )
    (tmp_path / "train/green/0000.png").unlink()
    with pytest.raises(UserError, match=r"needs 19 distinct .* Too small: green \(18\)\."):
        plan()
    assert plan(tpr=0.9).classes == ("blue", "green", "red")
    with pytest.raises(UserError, match="to fit the detector"):
        plan(detector=("knn:k=28",), classes=("blue",))


def test_a_method_brings_its_networks_and_detectors(tmp_path, plan):
    class_folders(tmp_path, train=30)
    assert [(arm.recipes, arm.detectors) for arm in plan().arms] == [((), ("local-mahalanobis",))]
    found = plan(method=["mood", "dml-plus"], detector=["knn", "dml-plus"])
    assert [arm.detectors for arm in found.arms] == [("knn",), ("knn", "dml-plus")]
    assert [recipe.loss for recipe in found.recipes.values()] == ["focal", "center"]


def test_a_class_without_test_images_is_named(tmp_path, plan):
    (class_folders(tmp_path) / "test/red").rename(tmp_path / "test/Red")
    with pytest.raises(UserError, match="No test images for: red"):
        plan()
    assert "Red" in ImageSet.load(plan(classes=("blue",)).images.tests["id"]).classes


def test_imagenet_labels_are_a_marked_leak_on_imagenet30(tmp_path, plan):
    images = [picture(0, seed, 2) for seed in range(600)]
    for split in ("train", "test"):
        write_parquet(tmp_path / f"{split}.parquet", images, label=list(IMAGENET30) * 20)
    assert not plan(backbone=DEFAULT_BACKBONE).facts["label_leak"]
    assert plan(backbone="resnet18.a1_in1k").facts["label_leak"]
    with pytest.raises(UserError, match="pre-training-only"):
        plan(preset="paper")


def test_a_comparator_keeps_its_own_network_beside_moods(tmp_path, plan):
    class_folders(tmp_path, train=30)
    found = plan(method=["mood", "geom", "dagmm"], image_size=64, detector=["geom", "knn"])
    own = {spec: (each.name, each.preprocessing.size) for (spec, _), each in found.own.items()}
    assert own == {"geom": ("wrn-10-4", 32), "dagmm": ("encoder-64-5", 32)}
    assert found.network.preprocessing.size == 64
    assert found.methods == {"mood": "frozen: knn", "geom": "geom", "dagmm": "dagmm: knn"}
    assert not plan(method=["geom", "rot"]).own  # Both start from the backbone.


def test_the_papers_preset_gives_its_detector_to_mood_alone(tmp_path, plan):
    class_folders(tmp_path, train=30)
    found = plan(method=["mood", "rot"], preset="paper")
    assert [arm.detectors for arm in found.arms] == [("mahalanobis:shrinkage=0",), ("rot",)]
    alone = SweepSettings.of(method=["rot"], preset="paper")
    assert (alone.superclasses, alone.architecture("cifar")) == ("csi", "wrn-16-4")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "godin"}, "Use mood benchmark"),
        ({"method": "dagmm"}, "trains the small encoder"),
        ({"method": "rot", "detector": "csi"}, "Add --method csi"),
        ({"method": "rot", "detector": "msp"}, "needs a classifier"),
        ({"method": "csi", "batch_size": 1}, "That takes 2"),
        ({"detector": "geom"}, "Add --method geom"),
    ],
)
def test_a_comparators_misuse_is_named(tmp_path, plan, given, message):
    class_folders(tmp_path, train=30)
    with pytest.raises(UserError, match=message):
        plan(**given)
