"""The graph that Prefect records, read from its API, is each flow's data flow."""

import os

import httpx
import pytest

import running
from mood.flows.benchmark import benchmark
from mood.flows.fit import fit
from mood.flows.sweep import one_class_sweep
from mood.infra import workspace
from samples import class_folders, flat_folder

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("services")]
START = {"download": set(), "plan-job": {"download"}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    # Python keeps one object for each one-letter name, which must not link the classes.
    return class_folders(tmp_path_factory.mktemp("data"), ("0", "1", "2"))


def graph(run, count):
    """For each of the run's nodes, its name and its direct parents' names, once all have landed."""

    def read():
        url = f"{os.environ['PREFECT_API_URL']}/flow_runs/{run}/graph-v2"
        answer = httpx.get(url, headers={"Authorization": f"Bearer {workspace.secret()}"})
        nodes = dict(answer.json()["nodes"])
        return nodes if len(nodes) >= count else None

    nodes = running.wait_until(read, 30)
    parents = {key: {each["id"] for each in node["parents"]} for key, node in nodes.items()}

    def ancestors(key):
        return {far for near in parents[key] for far in (near, *ancestors(near))}

    direct = {key: own - {far for p in own for far in ancestors(p)} for key, own in parents.items()}
    return [(nodes[key]["label"], {nodes[p]["label"] for p in direct[key]}) for key in nodes]


def flow_runs(summary):
    """The Prefect ids of the flow run and of its subflows, by name."""
    parent, children = running.mlflow_family(workspace.home(), summary["mlflow_run_id"])
    return {
        name: run.data.tags["prefect_flow_run"] for name, run in (children | {"": parent}).items()
    }


def test_every_class_follows_the_extraction_and_aggregation_follows_them_all(data, backbone):
    runs = flow_runs(one_class_sweep(data, backbone=backbone, detector=["knn", "mahalanobis"]))
    classes = {f"one-class / class: {name}" for name in "012"}
    assert dict(graph(runs[""], 8)) == START | {
        "extract": {"plan-job"},
        **{name: {"extract"} for name in classes},
        "aggregate": classes,
        "report": {"aggregate"},
    }
    chain = [("fit", set()), ("calibrate", {"fit"}), ("score", {"calibrate"})]
    assert graph(runs["1"], 6) == 2 * chain


def test_each_seed_of_a_benchmark_follows_the_plan_alone(data, backbone, tmp_path):
    given = {"ood": flat_folder(tmp_path / "ood", 3, 5), "detector": "knn", "seed": [0, 1]}
    runs = flow_runs(benchmark(data, backbone=backbone, finetune=False, **given))
    arms = {f"evaluation / network: frozen (seed {seed})" for seed in (0, 1)}
    assert dict(graph(runs[""], 6)) == START | {arm: {"plan-job"} for arm in arms} | {
        "aggregate": arms,
        "report": {"aggregate"},
    }
    assert dict(graph(runs["frozen (seed 1) · knn"], 5)) == {
        "extract": set(),
        "classify": {"extract"},
        "fit": {"extract"},
        "calibrate": {"fit"},
        "score": {"calibrate"},
    }


def test_a_fit_is_one_chain(data, backbone, tmp_path):
    run = flow_runs(fit(data, backbone=backbone, out=tmp_path))[""]
    names = "download", "plan-job", "extract", "fit", "calibrate", "save-detector", "report-fit"
    assert graph(run, 7) == [(name, set(names[:at][-1:])) for at, name in enumerate(names)]
