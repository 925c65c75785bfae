"""What an embedded run survives."""

import errno
import os
import resource
import threading
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from prefect import flow
from typer.testing import CliRunner

import running
from mood.flows.cli import app, session
from mood.flows.training import train
from mood.infra.tracking import liveness
from mood.infra.workspace import pruning
from mood.tasks.step import step
from ood_models.errors import UserError
from ood_models.serving.batch import score_files
from ood_models.settings import ScoreSettings
from ood_models.storage.artifact import Artifact
from ood_models.storage.destination import staging
from samples import class_folders, flat_folder

SAVED = Path(__file__).parents[1] / "formats/1/detector"


@pytest.mark.services
def test_passing_faults_are_retried_and_mistakes_are_not(services, monkeypatch):
    monkeypatch.setattr("mood.tasks.step.RETRY_SECONDS", 0)

    def attempts(error):
        made = []

        @step
        def fails():
            made.append(error)
            raise error

        flow(lambda: fails())(return_state=True)
        return len(made)

    errors = ConnectionError(), UserError("no"), OSError(errno.ENOSPC, "full")
    assert list(map(attempts, errors)) == [4, 1, 1]


@pytest.mark.services
def test_a_runs_own_server_turns_away_a_client_without_the_secret(services):
    assert httpx.post(f"{os.environ['PREFECT_API_URL']}/flow_runs/filter").status_code == 401


@pytest.mark.services
@pytest.mark.slow
def test_two_workers_listen_on_loopback_only(services, tmp_path):
    addresses, done = set(), threading.Event()

    def watch():
        while not done.wait(0.2):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if "RayTrainWorker" in " ".join(process.cmdline()):
                        listening = (c for c in process.net_connections() if c.status == "LISTEN")
                        addresses.update(c.laddr.ip.removeprefix("::ffff:") for c in listening)

    threading.Thread(target=watch, daemon=True).start()
    try:
        train("finetune", dataset=str(class_folders(tmp_path)), preset="tiny", workers=2, epochs=20)
    finally:
        done.set()
    assert addresses == {"127.0.0.1"}


def test_a_write_that_fails_leaves_nothing(store):
    limits, artifact = resource.getrlimit(resource.RLIMIT_FSIZE), Artifact(store, "big")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            artifact.write({"a.json": b"0" * 5000})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path(artifact.location()).iterdir())


@pytest.mark.parametrize(
    ("place", "advice"),
    [("home/store/a", "MOOD_STORAGE"), ("home/logs", "MOOD_HOME"), ("out.csv", "write to another")],
)
def test_advice_on_a_full_disk_fits_what_was_written(tmp_path, monkeypatch, place, advice):
    monkeypatch.setenv("MOOD_HOME", str(tmp_path / "home"))
    message = session._full_disk(OSError(errno.ENOSPC, "full", str(tmp_path / place)))
    assert str(tmp_path / place) in message
    assert advice in message


def test_scoring_needs_no_workspace_and_refuses_a_second_writer(tmp_path):
    (tmp_path / "file").touch()  # Not even root can make a folder inside it.
    home, out, temporary = tmp_path / "file/home", tmp_path / "scores.csv", tmp_path / "tmp"
    temporary.mkdir()
    words = str(SAVED), str(flat_folder(tmp_path / "new", 0, 3))
    with staging(out), pytest.raises(UserError, match="Another run is writing"):
        score_files(ScoreSettings.of(detector=words[0], paths=words[1:], out=str(out)), "unused")
    settings = {"HOME": str(home), "TMPDIR": str(temporary)}
    done = running.mood(home / ".mood", "score", *words, "--out", out, **settings)
    assert done.returncode == 0, done.stderr
    assert len(out.read_text().splitlines()) == 1 + 3
    assert not [*temporary.glob("mood-*"), *tmp_path.glob(".*")]


def test_pruning_spares_results_the_users_files_and_a_running_job(store, monkeypatch):
    monkeypatch.setenv("MOOD_STORAGE", store)
    name = "0" * 24
    kept = [Artifact(store, key) for key in (f"runs/{name}", f"networks/{name}", "features/mine")]
    for artifact in (*kept, cached := Artifact(store, f"features/{name}/shard")):
        artifact.write({"a.json": b"0" * 1000})
    with liveness.heartbeat("a"), pytest.raises(UserError, match="A run is using"):
        pruning.prune()
    assert pruning.prune(older_than_days=1) == 0
    before = pruning.sizes()["features"]
    assert pruning.prune() == before - pruning.sizes()["features"] > 1000
    assert [each.exists() for each in (*kept, cached)] == [True, True, True, False]


def test_the_kuberay_jobs_command_is_one_of_ours(monkeypatch):
    job = yaml.safe_load((Path(__file__).parents[2] / "infra/rayjob.yaml").read_text())["spec"]
    calls = []
    monkeypatch.setattr(
        "mood.flows.cli.commands.run", lambda name, given, as_json: calls.append(given)
    )
    CliRunner().invoke(app, job["entrypoint"].split()[1:])
    assert 2 * calls[0]["workers"] == job["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"]
