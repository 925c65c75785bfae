"""The flows on a two-node Ray cluster, with S3 storage and servers on PostgreSQL. In order."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest

import running
import servers
from running import mood, mood_json, wait_until
from samples import class_folders, tiny_backbone

pytestmark = [
    pytest.mark.services,
    pytest.mark.slow,
    pytest.mark.skipif(not (servers.POSTGRES and servers.WEED), reason="needs initdb and weed"),
]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    root, private = tmp_path_factory.mktemp("team"), tmp_path_factory.mktemp("private")
    words = [
        class_folders(private / "data"),
        "--backbone",
        tiny_backbone(private / "net"),
        "--precision",
        "float32",
    ]
    with servers.Team(root) as started:
        started.start_all(hidden=private)
        started.words, started.private = list(map(str, words)), private
        started.embedded = mood_json(root / "embedded", "sweep", *words)
        started.gcs = f"127.0.0.1:{started.port['gcs']}"
        yield started


def run(team, *command, **more):
    settings = running.environment(team.root / "me", **team.settings | more)
    done = subprocess.run(
        command, env=settings, capture_output=True, text=True, timeout=600, cwd=team.root
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert team.settings["AWS_SECRET_ACCESS_KEY"] not in done.stdout + done.stderr
    return done.stdout


def job(team, *words):
    output = run(
        team, "ray", "job", "submit", "--address", team.url["jobs"], "--", "mood", *words, "--json"
    )
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def figures(summary):
    return [row[key] for row in summary["classes"] for key in ("auroc", "fpr95", "tpr")]


def keys(team, prefix):
    pages = team.s3.get_paginator("list_objects_v2").paginate(Bucket="mood", Prefix=prefix)
    return [item["Key"] for page in pages for item in page.get("Contents", [])]


def test_a_job_sweeps_as_the_embedded_run_does(team):
    summary = job(team, "sweep", *team.words)
    assert figures(summary) == pytest.approx(figures(team.embedded))
    assert summary["report"].removeprefix("s3://mood/") in keys(team, "store/runs")
    assert any(key.endswith("report.html") for key in keys(team, "mlflow/"))


def test_a_job_trains_on_both_nodes(team):
    summary = job(
        team,
        "train",
        "finetune",
        *team.words,
        "--preset",
        "tiny",
        "--workers",
        "2",
        "--epochs",
        "6",
    )
    assert summary["metrics"]["held_out_accuracy"] > 0.9
    assert summary["output"].startswith("s3://mood/store/networks/")


def test_the_deployment_runs_through_a_client_address(team):
    settings = {
        "RAY_ADDRESS": f"ray://127.0.0.1:{team.port['client']}",
        "MOOD_STORAGE": "s3://mood/deployed",
    }
    run(team, "mood", "deploy", "--limit", "2", **settings)
    deployed = httpx.get(
        f"{team.settings['PREFECT_API_URL']}/deployments/name/mood/one-class-sweep"
    )
    assert deployed.json()["global_concurrency_limit"]["limit"] == 2
    assert team.settings["AWS_SECRET_ACCESS_KEY"] not in deployed.text
    team.start(
        "worker", ["prefect", "worker", "start", "--pool", "mood"], PREFECT_WORKER_QUERY_SECONDS="1"
    )
    values = {"dataset": team.words[0], "backbone": team.words[2], "precision": "float32"}
    run(
        team,
        "prefect",
        "deployment",
        "run",
        "mood/one-class-sweep",
        "--watch",
        "--params",
        json.dumps(values),
    )
    servers.kill(team.processes["worker"])
    (key,) = [key for key in keys(team, "deployed/runs") if key.endswith("summary.json")]
    summary = json.load(team.s3.get_object(Bucket="mood", Key=key)["Body"])
    assert figures(summary) == pytest.approx(figures(team.embedded))
    file = Path(__file__).parents[3] / "infra/prefect.yaml"
    assert "mood/score" in run(
        team, "prefect", "--no-prompt", "deploy", "--all", "--prefect-file", file
    )


def test_storage_that_a_node_cannot_see_and_an_absent_cluster_are_refused(team):
    cases = [({"RAY_ADDRESS": f"127.0.0.1:{running.unused_port()}"}, "No Ray cluster answers")]
    if os.geteuid() == 0:
        cases.append(
            (
                {"RAY_ADDRESS": team.gcs, "MOOD_STORAGE": str(team.private / "store")},
                "cannot see the storage",
            )
        )
    for settings, message in cases:
        done = mood(team.root / "me", "sweep", *team.words, **team.settings | settings)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_losing_a_node_and_then_mlflow_costs_no_result(team):
    words = [
        "sweep",
        "digits",
        "--image-size",
        "56",
        "--classes",
        "3",
        "--precision",
        "float32",
        "--json",
    ]
    expected = mood_json(team.root / "embedded", *words[:-1])
    settings = team.settings | {"RAY_ADDRESS": team.url["jobs"], "MOOD_STORAGE": "s3://mood/faults"}
    command = [running.MOOD, *words, "--seed", "0"]
    sweep = subprocess.Popen(
        command, env=running.environment(team.root / "me", **settings), stdout=subprocess.PIPE
    )
    try:
        wait_until(lambda: keys(team, "faults/features") or sweep.poll() is not None)
        servers.kill(team.processes["node"])
        servers.kill(team.processes["mlflow"])
        summary = json.loads(sweep.communicate(timeout=400)[0])
    finally:
        sweep.kill()
    assert summary["mean_auroc"] == pytest.approx(expected["mean_auroc"], abs=1e-4)
    shards = [key for key in keys(team, "faults/features") if key.endswith("manifest.json")]
    assert len(shards) == 1 + 3  # of the class's training images, and of 599 test images
    assert summary["report"].removeprefix("s3://mood/") in keys(team, "faults/runs")
