"""What users stored must keep opening. Never regenerate a folder in tests/formats; add one."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ood_models import OODDetector
from ood_models.data.packs import pack_encoded
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.serving.export import export
from ood_models.serving.saved_detector import SavedDetector
from ood_models.settings.recipes import make_recipe
from ood_models.storage.artifact import Artifact
from ood_models.training.job import Job
from ood_models.training.learner import Learner
from samples import picture, plate

FIRST = Path(__file__).parents[2] / "formats" / "1"


def test_a_saved_detector_and_a_runs_own_give_the_scores_that_they_gave():
    run = Artifact(str(FIRST / "store"), "runs/sample")
    for bundle in SavedDetector.load(FIRST / "detector"), export(run, None, None, None):
        rows = list(bundle.rows([picture(0, 99, 8), picture(2, 0, 8)]))
        assert [row["score"] for row in rows] == pytest.approx([18.01, 41830], rel=0.02)
        assert [row["is_ood"] for row in rows] == [False, True]


def test_a_network_and_a_checkpoint_load(store):
    network = Network.load(Artifact.at(next((FIRST / "store/networks").iterdir())))
    assert (network.classes, len(network.seen())) == (("red", "green"), 21)
    images = replace(pack_encoded([picture(0, 0)], store), classes=network.classes)
    job = Job.of(
        make_recipe("mcf", schedule="tiny"),
        network,
        images,
        images,
        store,
        Runtime("cpu", "float32"),
    )
    shutil.copytree(FIRST / "checkpoints", (job.work / "checkpoints").location())
    assert (
        job.key == "1b4ec85967e768ae9bca94f7"
    )  # Under which format 1 stored this job's checkpoints.
    learner = Learner(job, job.objective(network.classes))
    assert learner.restore(job.last_checkpoint())[0] == 1
    assert (learner.objective.head.arrays().weight == network.head().weight).all()


def test_a_detector_with_a_pixel_range_and_a_rare_class_gives_the_scores_that_it_gave():
    noise = np.random.default_rng(99).integers(200, size=(8, 8), dtype="u2")
    rows = OODDetector.load(FIRST.with_name("2") / "detector").rows([noise + 1000, noise + 1600])
    assert [row["score"] for row in rows] == pytest.approx([7.971, 677.1], rel=0.02)
    assert (rows[1]["is_ood"], rows[1]["p_value"]) == (True, 1 / 7)


def test_a_detector_with_patches_gives_the_scores_and_boxes_that_it_gave():
    detector = OODDetector.load(FIRST.with_name("3") / "detector")
    good, bad = detector.rows([plate(99, (40, 56)), plate(99, (40, 56), (8, 8, 20, 20))])
    assert (good["score"], bad["score"]) == pytest.approx((-1.675, 62.04), rel=0.02)
    assert (good["is_ood"], bad["box_left"], bad["box_bottom"]) == (False, 6, 21)


def test_an_updated_detector_with_known_bad_images_scores_and_is_updated_as_it_was():
    detector, good = OODDetector.load(FIRST.with_name("4") / "detector"), plate(99, (40, 56))
    scores = detector.score([good, plate(99, (40, 56), (8, 8, 20, 20))])
    assert scores == pytest.approx([-0.896, 72.78], rel=0.02)
    assert detector.update(add=plate(31, (40, 56))).info()["parent"] == "3d913c3a9652"
