"""What the two UIs show of a run, read from their APIs."""

import json
import os
from pathlib import Path

import httpx
import pytest
from prefect.utilities.callables import parameter_schema

import running
from mood.flows.benchmark import benchmark
from mood.flows.fit import fit
from mood.flows.sweep import one_class_sweep
from mood.infra import workspace
from mood.infra.tracking.mlflow_runs import DESCRIPTION, client
from ood_models.errors import UserError
from ood_models.reports.reading import COLUMNS
from ood_models.settings import BenchmarkSettings, TrainSettings
from ood_models.settings.names import run_name
from samples import class_folders, flat_folder

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("services")]
SHARED_KEYS = {"auroc", "ood_rejected"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    return class_folders(root / "colours", ("red", "green")), flat_folder(root / "yellow", 3, 5)


def prefect(path, **body):
    headers = {"Authorization": f"Bearer {workspace.secret()}"}
    url = f"{os.environ['PREFECT_API_URL']}/{path}/filter"
    return httpx.post(url, json=body, headers=headers).json()


def test_a_name_says_what_differs():
    given = {"dataset": "/data/cifar10", "preset": "fast"}
    assert run_name(BenchmarkSettings.of(**given)) == "cifar10 · benchmark · fast"
    assert run_name(BenchmarkSettings.of(**given, method="dml", seed=(0, 1), trim=False)) == (
        "cifar10 · benchmark · fast · seed 0, 1 · no trim · method dml"
    )
    assert run_name(TrainSettings.of(**given, recipe="mcf")) == "cifar10 · train · mcf · fast"


def test_a_benchmark_is_named_linked_and_has_a_child_for_each_detector(data, backbone):
    given = {"ood": data[1], "backbone": backbone, "detector": ["knn", "mahalanobis"]}
    summary = benchmark(data[0], finetune=False, **given)
    parent, children = running.mlflow_family(workspace.home(), summary["mlflow_run_id"])
    ids = {"id": {"any_": [parent.data.tags["prefect_flow_run"]]}}
    (flow_run,) = prefect("flow_runs", flow_runs=ids)
    assert flow_run["name"] == parent.info.run_name
    assert flow_run["name"].startswith("colours · benchmark · default · ")
    assert set(flow_run["tags"]) == {"colours", "benchmark", "default"}
    assert flow_run["state"]["message"] == summary["headline"]
    shown = " ".join(each["data"] for each in prefect("artifacts", flow_runs=ids))
    assert f"/runs/{parent.info.run_id}/artifacts/report.html?" in shown

    assert set(children) == {"frozen · knn", "frozen · mahalanobis"}
    for row in summary["results"]:
        child = children[f"frozen · {row['detector']}"].data
        assert child.metrics["auroc"] == child.metrics["yellow/auroc"] == row["auroc"]
        assert (child.params["detector"], child.params["image_size"]) == (row["detector"], "32")
    for run in parent, *children.values():
        assert run.data.metrics.keys() == parent.data.metrics.keys() > SHARED_KEYS
        assert f"/flow-run/{run.data.tags['prefect_flow_run']})" in run.data.tags[DESCRIPTION]
        inputs = {each.dataset.name: each.dataset for each in run.inputs.dataset_inputs}
        sizes = {name: json.loads(each.profile)["num_rows"] for name, each in inputs.items()}
        assert sizes == {"colours": 48, "colours test": 20, "yellow": 5}
        assert inputs["colours"].digest == summary["provenance"]["train_fingerprint"]

    page = Path(summary["report"]).read_text()
    assert page.index("<h1>knn keeps") < page.index("mood export") < page.index("<table")
    assert all(page.count(f"<strong>{name}:") == 1 for name in ("AUROC", "FPR95", "AUPR-in"))
    assert all("better" in COLUMNS[name] for name in ("AUROC", "FPR95", "AUPR-in"))


def test_a_models_page_says_what_it_is(data, backbone, tmp_path):
    summary = fit(data[0], out=tmp_path / "my.parts", backbone=backbone, ood=data[1], register="p")
    run = client().get_run(summary["mlflow_run_id"])
    model = client().get_logged_model(run.outputs.model_outputs[0].model_id)
    assert run.data.metrics.keys() > SHARED_KEYS
    assert (model.name, model.params["Normal images"]) == ("my_parts", "48")
    for text in model.tags[DESCRIPTION], client().get_model_version("p", "1").description:
        assert f"above {summary['threshold']:.4g}" in text and "mlflow models serve" in text


def test_a_wrong_parameter_is_the_runs_state():
    with pytest.raises(UserError, match="Did you mean 'fast'") as raised:
        one_class_sweep("digits", preset="fsat")
    (run,) = prefect("flow_runs", flow_runs={"name": {"any_": ["sweep · wrong parameters"]}})
    assert (run["state"]["type"], run["state"]["message"]) == ("FAILED", str(raised.value))


def test_the_form_starts_with_the_common_parameters_and_their_choices():
    fields = parameter_schema(one_class_sweep).model_dump_for_openapi()["properties"]
    ordered = sorted(fields.values(), key=lambda each: each["position"])
    titles = [each["title"] for each in ordered]
    assert titles[:6] == ["Dataset", "Preset", "Method", "Detector", "Classes", "Finetune"]
    assert all(title.startswith("More · ") for title in titles[6:])
    assert all(each["description"] for each in ordered)
    assert "fast" in fields["preset"]["enum"] and "csi" in fields["method"]["items"]["enum"]
