"""All the comparators, in one tiny sweep and one tiny benchmark.

Ray Train takes longer to start than these take to train. So the sweep's quick form trains the
same jobs in this process first, and the flow finds them stored.
"""

from pathlib import Path

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import running
from mood.flows.benchmark import benchmark
from mood.flows.parameters import resolve
from mood.flows.sweep import one_class_sweep
from mood.infra import workspace
from mood.tasks.data import split_class
from mood.tasks.planner import make_plan
from mood.tasks.training import Stage
from ood_models import OODDetector
from ood_models.data.datasets import Source
from ood_models.errors import PartialFailure
from ood_models.serving.export import export
from ood_models.settings import SweepSettings
from ood_models.storage.artifact import Artifact
from ood_models.training.loop import train
from samples import class_folders, flat_folder

pytestmark = [
    pytest.mark.services,
    pytest.mark.usefixtures("services"),
    pytest.mark.filterwarnings("ignore:Logger .prefect.task_runs"),  # from a task outside a flow
]
ONE_CLASS = ["oc-svm", "dagmm", "dsebm", "adgan", "geom", "rot", "rot-trans", "goad", "csi"]
MULTI_CLASS = ["ssd", "ssd-plus", "knn-plus", "godin", "rot-labelled", "csi-labelled"]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("MOOD_STORAGE", str(tmp_path / "store"))
    return class_folders(tmp_path / "data", ("red", "green"), train=20, test=3)


def train_here(data, given):
    plan = make_plan(resolve(SweepSettings, {"dataset": data} | given), Source.at(str(data)))
    images = split_class(plan, "red", 0)
    for (spec, seed), network in plan.own.items():
        train(Stage(plan.recipes[spec], network, images, seed).job(plan))


def exported(summary, name, detector, folder):
    run = Artifact(workspace.storage(), f"runs/{summary['mlflow_run_id']}")
    export(run, name, detector, None).save(folder / detector)
    return OODDetector.load(folder / detector)


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nine_methods_beside_mood_in_one_sweep(data, backbone, tmp_path, on_ray):
    given = {"method": ["mood", *ONE_CLASS], "preset": "tiny", "classes": "red", "tpr": 0.85}
    given |= {"backbone": backbone, "image_size": 32, "precision": "float32"}
    if not on_ray:
        train_here(data, given)
    summary = one_class_sweep(data, **given)
    assert list(summary["methods"]) == given["method"]
    runs = running.mlflow_family(workspace.home(), summary["mlflow_run_id"])[1]
    assert set(runs) == {f"red with {method}" for method in given["method"]}
    assert summary["methods"]["mood"] == summary["mean_auroc"] == 1
    assert "steps" not in summary["training"]["mood"]

    scores = pq.read_table(summary["scores"]).to_pandas()
    page = Path(summary["report"]).with_name("tables.md").read_text()
    assert f"| Normal class | {' | '.join(given['method'])} |" in page
    for method in ONE_CLASS:
        own, cost = scores[scores.detector == method], summary["training"][method]
        auroc, logged = summary["methods"][method], runs[f"red with {method}"].data.metrics
        assert (
            auroc == logged["auroc"] == pytest.approx(roc_auc_score(own.label != "red", own.score))
        )
        assert "loss" in logged and cost["seconds"] > 0
        assert f"| {method} | {cost['network']} | {100 * auroc:.2f} | {cost['steps']:.0f} |" in page
        found = exported(summary, "red", method, tmp_path).score(data / "test/green")
        assert found == pytest.approx(own[own.label == "green"].score, rel=1e-3, abs=1e-3), method


@pytest.mark.slow
def test_six_methods_in_one_benchmark(data, tmp_path):
    ood = flat_folder(tmp_path / "yellow", 3, 3)
    given = {"method": MULTI_CLASS, "preset": "tiny", "ood": ood, "tpr": 0.85}
    given |= {"precision": "float32"}
    summary = benchmark(data, **given)
    assert [row["detector"] for row in summary["results"]] == MULTI_CLASS
    scores = pq.read_table(summary["scores"]).to_pandas()
    for method in MULTI_CLASS:
        own = scores[(scores.detector == method) & (scores.set == "yellow")]
        rows = exported(summary, method, method, tmp_path).rows(ood)
        assert [row["score"] for row in rows] == pytest.approx(own.score, rel=1e-2, abs=1e-3), (
            method
        )
        classes = [None] * 3 if method == "ssd" else list(own.predicted)
        assert [row.get("class") for row in rows] == classes
        assert summary["training"][method]["steps"] == 8


@pytest.mark.slow
def test_a_method_that_fails_on_a_class_costs_only_its_own_result(data, backbone):
    given = {"preset": "tiny", "classes": "red", "tpr": 0.85, "image_size": 32, "lr": 1e30}
    with pytest.raises(PartialFailure, match="Class red with rot failed: The loss") as failure:
        one_class_sweep(data, method=["rot", "mood"], backbone=backbone, **given)
    assert failure.value.summary["methods"] == {"mood": 1}
