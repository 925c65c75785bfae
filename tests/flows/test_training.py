"""The flows that train, on real Prefect, Ray Train and MLflow."""

import tomllib
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import running
from mood.flows.benchmark import benchmark
from mood.flows.sweep import one_class_sweep
from mood.flows.training import train
from mood.flows.tune import tune
from mood.infra import workspace
from ood_models import OODDetector
from ood_models.data.imageset import digest
from ood_models.errors import UserError
from ood_models.serving.export import export
from ood_models.settings.methods import METHODS, Arm, Method
from ood_models.storage.artifact import Artifact
from samples import class_folders, flat_folder

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("services")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    return {
        "dataset": class_folders(root / "id", train=40),
        "ood": str(flat_folder(root / "yellow", 3, 20)),
    }


def children(summary):
    return running.mlflow_family(workspace.home(), summary["mlflow_run_id"])[1]


@pytest.mark.slow
def test_all_four_stages_then_the_benchmark(data):
    settings = data | {"preset": "tiny", "stages": ["pretrain", "intermediate"], "each_stage": True}
    summary = benchmark(**settings)
    assert list(summary["networks"]) == ["finetune", "intermediate", "pretrain", "random weights"]
    assert summary["id_accuracy"] > 0.9
    runs = children(summary)
    client = running.mlflow_client(workspace.home())
    for stage in ("tokenizer", "pretrain", "intermediate", "finetune"):
        assert len(client.get_metric_history(runs[f"train {stage}"].info.run_id, "loss")) == 12

    scores, first = pq.read_table(summary["scores"]).to_pandas(), summary["results"][0]
    own = scores[(scores.network == "finetune") & (scores.detector == first["detector"])]
    assert first["auroc"] == pytest.approx(roc_auc_score(own.set != "id", own.score))
    missed = own[(own.set != "id") & ~own.is_ood]
    assert sum(row["images"] for row in summary["undetected"]) == len(missed)

    trained = Path(runs["train finetune"].data.tags["result"])
    seen = set(pq.read_table(trained / "seen.parquet")["digest"].to_pylist())
    files = data["dataset"].glob("train/*/*")
    assert sum(digest(file.read_bytes()) not in seen for file in files) == 19

    again = benchmark(**data, backbone=trained, finetune=False, detector=[first["detector"], "msp"])
    assert (again["extracted"], again["results"][0]["auroc"]) == (0, first["auroc"])


def test_dml_plus_trains_two_networks_and_reports_diagnostics(data, tmp_path):
    detectors = ["dml-plus", "mnc", "dml", "odin"]
    summary = benchmark(**data, method="dml-plus", preset="tiny", detector=detectors)
    assert [row["detector"] for row in summary["results"]] == detectors
    classifiers = summary["networks"]["mcf + mnc"]["classifiers"]
    assert list(classifiers) == ["mcf", "mnc", "summed logits", "summed unit logits"]
    logged = children(summary)["mcf + mnc · mnc"].data.metrics
    assert logged["mnc/wfc"] == classifiers["mnc"]["wfc"] > 0
    assert {"mcf/cfc", "summed logits/ece_scaled"} < logged.keys()

    scores = pq.read_table(summary["scores"]).to_pandas()
    for name in ("dml-plus", "odin"):
        export(
            Artifact(workspace.storage(), f"runs/{summary['mlflow_run_id']}"), None, name, None
        ).save(tmp_path / name)
        expected = scores[(scores.detector == name) & (scores.set == "yellow")].score
        assert OODDetector.load(tmp_path / name).score(data["ood"]) == pytest.approx(
            expected, rel=0.01
        )


@pytest.mark.slow
def test_two_workers_give_the_weights_of_one(data):
    recipe = "finetune:augment=none,optimizer=sgd,lr=0.05,batch_size=11"
    settings = {"dataset": data["dataset"], "preset": "tiny", "precision": "float32"}
    one, two = (
        load_file(Path(train(recipe, workers=count, **settings)["output"], "model.safetensors"))
        for count in (1, 2)
    )
    torch.testing.assert_close(one, two, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_sweep_fine_tunes_more_classes_than_fit_at_once(data, backbone):
    summary = one_class_sweep(data["dataset"], backbone=backbone, finetune=True, epochs=1)
    assert summary["mean_auroc"] > 0.9
    assert all("loss" in run.data.metrics for run in children(summary).values())


@pytest.mark.slow
def test_a_method_with_an_objective_from_a_file_works_in_a_sweep(data, tmp_path, monkeypatch):
    (code := tmp_path / "mine.py").write_text(
        "from ood_models.training.objectives.cross_entropy import CrossEntropy\n"
        "class Mine(CrossEntropy): ...\n"
    )
    monkeypatch.setitem(METHODS, "mine", Method("", (Arm("mine", (f"{code}:Mine",), ("msp",)),)))
    summary = one_class_sweep(
        data["dataset"], method=["mine", "mood"], preset="tiny", arch="vit-1-32", classes="red"
    )
    names = [each["detector"] for each in summary["detectors"]]
    assert names == ["mine: msp", "frozen: local-mahalanobis"]
    assert {"loss", "auroc"} < children(summary)["red with mine"].data.metrics.keys()


def test_a_researchers_own_classifier_and_detector(data, tmp_path):
    (code := tmp_path / "mine.py").write_text(
        "from torch import nn\nfrom ood_models.detectors import Detector\n"
        "def net(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))\n"
        "class Mine(Detector):\n"
        "    def _score(self, features): return features.logits.sum(axis=1)\n"
    )
    torch.save({"2.weight": torch.eye(3), "2.bias": torch.zeros(3)}, file := tmp_path / "net.pth")
    own = {"arch": f"{code}:net", "checkpoint": file, "image_size": 32, "mean": 0.5, "std": 0.5}
    (detector := tmp_path / "score.py").write_text(code.read_text())
    own |= data | {"detector": [f"{detector}:Mine", "msp"], "tpr": 0.9}
    summary = benchmark(**own, class_order=["red", "green", "blue"])
    assert (summary["id_accuracy"], summary["results"][0]["auroc"]) == (1, 1)
    assert "9 ID test images calibrate" in summary["notes"][0]

    detector.write_text(code.read_text().replace("return features", "return -features"))
    edited = benchmark(**own, class_order=["red", "green", "blue"])
    assert (edited["extracted"], edited["results"][0]["auroc"]) == (0, 0)
    with pytest.raises(UserError, match="near chance"):
        benchmark(**own, class_order=["green", "blue", "red"])


def test_frozen_features_are_shared_by_seeds(data, backbone):
    summary = benchmark(**data, backbone=backbone, finetune=False, seed=[0, 1], detector="knn")
    assert summary["extracted"] <= 3 * 50 + 20
    assert summary["results"][0]["auroc_sd"] == 0


@pytest.mark.slow
def test_a_search_can_be_repeated_and_its_output_trains(data, tmp_path):
    settings = {"dataset": data["dataset"], "recipe": "mcf", "preset": "tiny", "trials": 4}
    summary = tune(**settings, out=(out := tmp_path / "best.toml"))
    assert set(children(summary)) == {f"trial {number}" for number in range(1, 5)}
    assert tomllib.loads(out.read_text()).items() > summary["best"]["settings"].items()
    trained = train("mcf", data["dataset"], config=out)
    assert trained["provenance"]["gamma"] == summary["best"]["settings"]["gamma"]
    assert tune(**settings)["best"]["auroc"] >= summary["best"]["auroc"]
