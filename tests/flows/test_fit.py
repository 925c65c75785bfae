"""From a folder to a served detector, through each way in."""

import csv
import sys
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pyarrow.parquet as pq
import pytest

import running
from mood.flows.fit import evaluate, fit, score, update
from mood.flows.survey import audit, embed
from mood.infra.tracking.mlflow_runs import client, tracking_uri
from ood_models import OODDetector, features_of
from ood_models.errors import RateExceeded, UserError
from samples import flat_folder, picture

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("services")]


@pytest.fixture(scope="module")
def made(tmp_path_factory, backbone, services):
    root = tmp_path_factory.mktemp("fit")
    normal, mixed = flat_folder(root / "normal", 0, 60), flat_folder(root / "mixed", 0, 4, first=0)
    (normal / "stray.png").write_bytes(picture(2, 0))
    flat_folder(mixed, 1, 4)
    given = {"backbone": backbone, "ood": mixed, "precision": "float32", "register": "red@served"}
    summary = fit(normal, out=root / "detector", **given)
    rows = OODDetector.load(summary["output"]).rows(mixed)
    return SimpleNamespace(root=root, normal=normal, mixed=mixed, summary=summary, rows=rows)


def assert_same(rows, expected):
    assert [float(r["score"]) for r in rows] == pytest.approx(
        [r["score"] for r in expected], rel=1e-3
    )
    assert [str(r["is_ood"]) for r in rows] == [str(r["is_ood"]) for r in expected]


def test_the_report_finds_the_stray_and_more_images_extract_only_those(made, backbone):
    assert made.summary["unusual"][0]["path"] == "normal/stray.png"
    assert made.summary["ood"][0]["caught"] == 0.5
    assert made.summary["unusual"][0]["stray"]
    assert made.summary["fitted_images"] < 61
    flat_folder(made.normal, 0, 2, first=5000)
    assert (
        fit(made.normal, out=made.root / "more", backbone=backbone, precision="float32")[
            "extracted"
        ]
        == 2
    )


def test_a_normal_class_among_the_ood_images_measures_false_alarms(backbone, tmp_path):
    for folder, kind, count in ("train/good", 0, 30), ("test/good", 0, 7), ("test/crack", 1, 5):
        flat_folder(tmp_path / "part" / folder, kind, count, first=100 * count)
    summary = fit(
        tmp_path / "part", out=tmp_path / "out", backbone=backbone, ood=tmp_path / "part/test"
    )
    ((normal,), (ood,)) = summary["normal"], summary["ood"]
    assert (normal["images"], ood["images"], ood["auroc"]) == (7, 5, 1)


def test_the_command_scores_as_python_does_gates_and_starts_no_service(made, tmp_path):
    words = ["score", made.summary["output"], made.mixed, "--out", out := tmp_path / "s.csv"]
    done = running.mood(tmp_path, *words, "--fail-above", "0.25", PYTHONPROFILEIMPORTTIME="1")
    assert (done.returncode, "4 of 8 images are OOD" in done.stdout) == (3, True)
    imported = done.stderr + next(tmp_path.glob("logs/*")).read_text()
    assert " timm\n" in imported
    assert not any(f" {name}\n" in imported for name in ("prefect", "mlflow", "ray", "pandas"))
    assert_same(list(csv.DictReader(out.read_text().splitlines())), made.rows)


def test_scoring_is_a_flow_too(made, tmp_path):
    with pytest.raises(RateExceeded):
        score(made.summary["output"], made.mixed, out=tmp_path / "s.parquet", fail_above=0.1)
    assert (tmp_path / "s.parquet").exists()


def test_a_registered_detector_is_updated_and_compared_with_its_parent(made, tmp_path):
    more, ood = flat_folder(tmp_path / "more", 0, 9, first=7000), flat_folder(tmp_path / "b", 2, 3)
    new = update("models:/red@served", add=more, out=tmp_path / "new", register="red@next")
    assert (new["registered"], new["parent"]) == ("models:/red/2", made.summary["id"])
    for name in "models:/red@next", "models:/red/2", "models:/red/latest", new["model_uri"]:
        assert OODDetector.load(name).info()["id"] == new["id"]
    with pytest.raises(UserError, match="Cannot find models:/red@other"):
        OODDetector.load("models:/red@other")
    fresh = flat_folder(tmp_path / "fresh", 0, 8, first=8000)
    found = evaluate([made.summary["output"], "models:/red@next"], normal=[fresh, more], ood=ood)
    assert (found["normal_images"], found["auroc"], len(found["detectors"])) == (8, 1, 2)
    assert "9 images were fitted on" in found["notes"][0]
    assert client().get_run(found["mlflow_run_id"]).data.metrics["caught"] == 1


def test_a_folder_is_embedded_and_audited(made, backbone, tmp_path):
    given = {"backbone": backbone, "precision": "float32"}
    embed(made.mixed, out=tmp_path / "e.parquet", **given)
    table = pq.read_table(tmp_path / "e.parquet").to_pydict()
    expected = features_of(table["path"], **given).embeddings
    assert sum(table["embedding"], []) == pytest.approx(expected.ravel().tolist(), abs=1e-4)  # noqa: RUF017
    with pytest.raises(UserError, match="not a table of findings"):
        audit(made.normal, out=tmp_path / "e.parquet", **given)
    found = audit(made.normal, out=tmp_path / "a.csv", **given)
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert str(made.normal / "stray.png") in [r["path"] for r in rows if r["is_outlier"] == "True"]
    assert "stray.png" in Path(found["report"]).read_text()


def test_the_served_model_scores_as_python_does_and_a_bad_image_fails_alone(made, tmp_path):
    port, scripts = running.unused_port(), Path(running.MOOD).parent
    command = [sys.executable, "-m", "mlflow", "models", "serve", "--env-manager", "local"]
    command += ["-p", str(port), "-m", "models:/red@served"]
    settings = running.environment(tmp_path, MLFLOW_TRACKING_URI=tracking_uri())
    server = psutil.Popen(command, env=settings | {"PATH": f"{scripts}:{settings['PATH']}"})

    def answers():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/ping").is_success

    images = [b64encode(Path(row["path"]).read_bytes()).decode() for row in made.rows]
    bad = [made.rows[0]["path"], b64encode(b"text").decode(), ""]
    try:
        running.wait_until(answers)
        request = {"inputs": {"image": bad + images}}
        answer = httpx.post(f"http://127.0.0.1:{port}/invocations", json=request, timeout=60)
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
        server.wait()
    rows = answer.json()["predictions"]
    assert [(row["is_ood"], bool(row["error"])) for row in rows[:3]] == [(None, True)] * 3
    assert_same(rows[3:], made.rows)
