"""The flow called from Python."""

import os
import shutil
from pathlib import Path

import pytest

import running
from mood.flows.sweep import one_class_sweep
from mood.infra import workspace
from ood_models.errors import PartialFailure
from samples import class_folders

pytestmark = pytest.mark.services


def test_a_bare_call_needs_no_set_up_and_one_set_of_images_gives_chance(tmp_path, backbone):
    data = class_folders(tmp_path, ("a", "b"))
    shutil.rmtree(data / "test/b")
    shutil.copytree(data / "test/a", data / "test/b")
    summary = one_class_sweep(data, backbone=backbone, classes="a")
    assert summary["mean_auroc"] == pytest.approx(0.5)
    assert not running.processes_of(workspace.home())
    assert "PREFECT_API_URL" not in os.environ


@pytest.mark.usefixtures("services")
class TestOnOneServer:
    def test_a_failed_class_is_named_and_the_others_are_kept(self, tmp_path, backbone):
        data = class_folders(tmp_path)
        for number in range(10):
            (data / f"train/green/{number:04}.png").write_text(f"not an image {number}")
        with pytest.raises(PartialFailure, match="Class green failed: 14 distinct") as failure:
            one_class_sweep(dataset=data, backbone=backbone)
        summary = failure.value.summary
        assert [row["name"] for row in summary["classes"]] == ["blue", "red"]
        assert "Class green failed" in Path(summary["report"]).with_name("tables.md").read_text()
        parent, children = running.mlflow_family(workspace.home(), summary["mlflow_run_id"])
        statuses = {name: child.info.status for name, child in children.items()}
        assert statuses == {"blue": "FINISHED", "green": "FAILED", "red": "FINISHED"}
        assert (parent.info.status, parent.data.metrics) == ("FAILED", {})
        flow_run = parent.data.tags["prefect_flow_run"]
        query = "SELECT state_type FROM flow_run WHERE id = ?"
        assert running.prefect_rows(workspace.home(), query, flow_run) == [("FAILED",)]

    def test_a_failed_detector_costs_only_its_own_results(self, tmp_path, backbone):
        data = class_folders(tmp_path, ("a", "b"))
        with pytest.raises(PartialFailure, match="a with relative-knn failed") as failure:
            one_class_sweep(data, backbone=backbone, detector=["relative-knn", "knn"], classes="a")
        assert [each["detector"] for each in failure.value.summary["detectors"]] == ["knn"]

    def test_cold_and_warm_caches_agree_and_seeds_share_features(
        self, tmp_path, backbone, monkeypatch
    ):
        settings = {"dataset": "digits", "backbone": backbone, "classes": [3]}
        first = one_class_sweep(**settings)
        seeds = one_class_sweep(**settings, seed=[0, 1, 2])
        monkeypatch.setenv("MOOD_STORAGE", (tmp_path / "elsewhere").as_uri())
        cold = one_class_sweep(**settings)
        assert cold["extracted"] == first["extracted"] > seeds["extracted"] == 0
        assert cold["classes"] == first["classes"]
        assert seeds["mean_auroc"] == pytest.approx(first["mean_auroc"])
        assert "tpr_sd" in seeds["classes"][0]
