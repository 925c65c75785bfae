"""Evaluating on labelled images, against counts made by hand."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from ood_models import OODDetector
from ood_models.data.datasets import TEST, open_path
from ood_models.errors import UserError
from ood_models.serving.evaluate import Examples, evaluate
from samples import flat_folder, picture


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("labelled")
    flat_folder(root / "train", 0, 50)
    flat_folder(root / "test/good", 0, 20, first=0)
    flat_folder(root / "test/faint", 0, 6, first=100)
    flat_folder(root / "test/blue", 2, 4)
    return root


@pytest.fixture(scope="module")
def detector(root, backbone):
    return OODDetector(backbone=backbone, precision="float32", tpr=0.8).fit(root / "train")


def test_the_figures_are_those_of_its_scores(detector, root):
    found = detector.evaluate(root / "test/good", [root / "test/faint", root / "test/blue"])
    paths = [root / "test" / name for name in ("good", "faint", "blue")]
    is_ood = np.arange(30) >= 20
    assert found["auroc"] == pytest.approx(roc_auc_score(is_ood, detector.score(paths)))
    assert found["auroc_low"] < found["auroc"] < found["auroc_high"]
    assert [row["tpr"] for row in found["thresholds"]] == [0.8, 0.9, 0.95, 0.98]
    for row in found["thresholds"]:
        flagged = detector.predict(paths, row["tpr"])
        assert (row["false_alarms"], row["caught"]) == (flagged[:20].mean(), flagged[20:].mean())
        wilson = binomtest(flagged[20:].sum(), 10).proportion_ci(method="wilson")
        assert (row["caught_low"], row["caught_high"]) == pytest.approx(wilson, abs=1e-6)


@pytest.mark.parametrize("names", [("good", "faint", "blue"), ("0", "1", "1")])
def test_a_list_and_a_folder_say_the_same_and_a_detector_equals_itself(detector, root, names):
    kinds = dict(zip(("good", "faint", "blue"), names, strict=True))
    lines = [f"{path},{kinds[path.parent.name]}" for path in root.glob("test/*/*")]
    (root / "list.csv").write_text("\n".join(["path,label", *lines]))
    saved = detector._fitted
    examples = Examples.of([saved], [], [], [open_path(str(root / "list.csv"), TEST)])
    listed = evaluate({"a": saved, "b": replace(saved)}, examples)[0]
    folder = detector.evaluate(root / "test/good", root / "test")
    assert (listed["auroc"], listed["ood_images"]) == (pytest.approx(folder["auroc"]), 10)
    assert {row["name"]: row["images"] for row in folder["kinds"]} == {"blue": 4, "faint": 6}
    second = listed["detectors"][1]
    assert second["difference_low"] == -second["difference_high"] < second["difference"] == 0


def test_training_images_and_unreadable_ones_are_left_out(detector, root):
    found = detector.evaluate([root / "train", root / "test/good"], [picture(2, 0), b"text"])
    assert (found["normal_images"], found["ood_images"], len(found["notes"])) == (20, 1, 2)
    with pytest.raises(UserError, match="not fitted on"):
        detector.evaluate(root / "train", root / "test/blue")
    with pytest.raises(UserError, match="as normal and as OOD"):
        detector.evaluate(root / "test/blue", root / "test/blue")
