"""The command line, as a separate process with everything embedded."""

import csv
import os
import shutil
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import running
from mood.flows.cli import app
from ood_models import OODDetector
from running import mood, mood_json, prefect_rows, processes_of, wait_until
from samples import class_folders

NAMES = ("<b>x [red] $y", "=1+1", "猫, 2")
SUBFLOWS = [f"class: {name}" for name in NAMES]


def test_help_imports_nothing_heavy():
    code = "import sys, mood.flows.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "pydantic", "prefect", "mlflow", "ray"} & set(loaded)


def test_help_starts_with_an_example_and_the_common_flags():
    shown = CliRunner().invoke(app, ["fit", "--help"]).stdout
    marks = "mood fit photos/normal", "Common:", "--overwrite", "Network:", "--backbone", "--json"
    assert sorted(marks, key=shown.index) == list(marks)
    assert CliRunner().invoke(app, ["--version"]).stdout == f"mood {version('mood-ood')}\n"


def test_list_shows_the_choices():
    shown = CliRunner().invoke(app, ["list"]).stdout
    assert all(name in shown for name in ("cifar100", "knn", "--image-size 112"))


@pytest.mark.parametrize(
    ("words", "classes"),
    [
        ("data --classes a b --seed 1 --json", ["a", "b"]),
        ("--classes a data --classes=b c", ["a", "b", "c"]),
        ("--crop data --classes -1", ["-1"]),
    ],
)
def test_a_list_flag_takes_several_values(monkeypatch, words, classes):
    calls = []
    monkeypatch.setattr(
        "mood.flows.cli.commands.run", lambda name, given, as_json: calls.append(given)
    )
    CliRunner().invoke(app, ["sweep", *words.split()])
    assert [(call["dataset"], call["classes"]) for call in calls] == [("data", classes)]


@pytest.mark.parametrize(
    ("words", "message"),
    [("cifar", "Did you mean 'cifar10'?"), ("digits --train-per-class 5", "Too small: 0 (5)")],
)
def test_a_mistake_exits_2_before_any_service_starts(tmp_path, words, message):
    done = mood(tmp_path, "sweep", *words.split(), "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.rglob("*.db"))


@pytest.mark.services
class TestEmbeddedSweep:
    @pytest.fixture(scope="class")
    @classmethod
    def ran(cls, tmp_path_factory, backbone):
        root = tmp_path_factory.mktemp("sweep")
        data, home = class_folders(root / "data", NAMES), root / "my home"
        (data / "test" / NAMES[1] / "empty.jpg").write_bytes(b"")
        words = ["sweep", data, "--backbone", backbone, "--detector", "mahalanobis", "knn:k=3"]
        (root / "cwd").mkdir()
        summary = mood_json(home, *words, cwd=root / "cwd")
        return SimpleNamespace(root=root, home=home, words=words, summary=summary)

    def test_the_summary_follows_from_the_per_image_scores(self, ran):
        scores = pq.read_table(ran.summary["scores"]).to_pandas()
        assert len(scores) == 2 * 3 * 31
        assert set(scores[scores.score.isna()].error) == {"empty file"}
        assert ran.summary["unreadable"] == {f"test/{NAMES[1]}/empty.jpg": "empty file"}
        assert {row["name"] for row in ran.summary["classes"]} == set(NAMES)
        for row in ran.summary["classes"]:
            own = scores[(scores.detector == "mahalanobis") & (scores.normal_class == row["name"])]
            own = own.dropna(subset="score")
            is_ood = own.label != row["name"]
            assert row["auroc"] == pytest.approx(roc_auc_score(is_ood, own.score))
            assert row["tpr"] == pytest.approx(1 - own[~is_ood].is_ood.mean())
        assert ran.summary["mean_auroc"] > 0.95

    def test_mlflow_has_comparable_runs_and_the_files(self, ran):
        parent, children = running.mlflow_family(ran.home, ran.summary["mlflow_run_id"])
        assert set(children) == set(NAMES)
        for child in children.values():
            assert child.info.status == parent.info.status == "FINISHED"
            assert child.data.params.keys() == parent.data.params.keys()
            assert child.data.metrics.keys() == parent.data.metrics.keys()
        assert parent.data.metrics["auroc"] == ran.summary["mean_auroc"]
        assert "knn_k_3/fpr95" in parent.data.metrics
        assert {"weights_fingerprint", "train_fingerprint", "version.timm"} < {*parent.data.params}
        files = {f.path for f in running.mlflow_client(ran.home).list_artifacts(parent.info.run_id)}
        assert {"auroc_matrix.png", "results.csv", "report.html"} < files

    def test_prefect_keeps_a_finished_subflow_for_each_class(self, ran):
        query = "SELECT name FROM flow_run WHERE parent_task_run_id IS NOT NULL"
        assert {name for (name,) in prefect_rows(ran.home, query)} == set(SUBFLOWS)
        for table in ("flow_run", "task_run"):
            assert prefect_rows(ran.home, f"SELECT DISTINCT state_type FROM {table}") == [
                ("COMPLETED",)
            ]

    def test_class_names_stay_text(self, ran):
        report = Path(ran.summary["report"])
        assert "&lt;b&gt;x" in report.read_text()
        assert "<b>x" not in report.read_text()
        with report.with_name("results.csv").open(encoding="utf-8-sig") as file:
            assert {row["class"] for row in csv.DictReader(file)} == {NAMES[0], "'=1+1", NAMES[2]}

    def test_a_classes_detector_can_be_exported(self, ran, tmp_path):
        words = ["export", ran.summary["mlflow_run_id"], "--out", tmp_path, "--class", NAMES[1]]
        assert mood(ran.home, *words).returncode == 0
        assert OODDetector.load(tmp_path).predict(ran.root / "data/test" / NAMES[0]).all()

    def test_detectors_are_compared_on_paired_resamples(self, ran):
        first, second = mood_json(ran.home, "compare", ran.summary["mlflow_run_id"])["results"]
        means = [each["mean"]["auroc"] for each in ran.summary["detectors"]]
        assert (first["low"], first["high"]) == (0, 0)
        assert second["low"] <= second["difference"] == pytest.approx(means[1] - means[0])

    @pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
    def test_a_browser_shows_the_names_as_text(self, ran, tmp_path):
        quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
        command = ["chromium", "--headless", "--no-first-run", f"--user-data-dir={tmp_path}"]
        command += [f"--disable-{name}" for name in quiet] + [
            "--host-resolver-rules=MAP * ~NOTFOUND"
        ]
        command += ["--no-sandbox"] if os.geteuid() == 0 else []
        page = subprocess.check_output(
            [*command, "--dump-dom", Path(ran.summary["report"]).as_uri()], text=True, timeout=120
        )
        assert ('<td class="label">&lt;b&gt;x' in page, "<b>" in page) == (True, False)
        assert page.count('src="data:image/png') == 4

    def test_nothing_is_left_running_or_lying_about(self, ran):
        assert not processes_of(ran.home)
        assert not list((ran.root / "cwd").iterdir())

    def test_a_repeat_extracts_nothing_and_prints_a_clean_table(self, ran):
        done = mood(ran.home, *ran.words)
        assert "All features were cached" in done.stderr
        assert done.stderr.count("Reading") == 1  # The job is planned once.
        assert all(name in done.stdout for name in NAMES)
        assert f"AUROC {100 * ran.summary['mean_auroc']:.2f}%" in done.stdout
        assert "INFO" not in done.stdout + done.stderr

    @pytest.mark.parametrize(
        "how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
    )
    def test_a_stopped_run_leaves_no_process(self, ran, how, tmp_path):
        output = tmp_path / "output"
        words = ["sweep", "digits", "--precision", "float32"]
        process = running.start(ran.home, *words, output=output)
        try:
            wait_until(lambda: "Extracting" in output.read_text() or process.poll() is not None)
        finally:
            process.send_signal(how)
        assert process.wait(120) == (130 if how == signal.SIGINT else -how), output.read_text()
        wait_until(lambda: not processes_of(ran.home), 60)
        stopped = running.mlflow_client(ran.home).search_runs(["1"], max_results=1)[0].info.run_id
        if how == signal.SIGKILL:  # The next run records its end.
            mood_json(ran.home, *ran.words)
        assert not prefect_rows(ran.home, "SELECT 1 FROM flow_run WHERE state_type = 'RUNNING'")
        assert running.mlflow_client(ran.home).get_run(stopped).info.status == "KILLED"
