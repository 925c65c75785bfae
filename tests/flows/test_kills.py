"""Runs whose processes are killed, by id, or whose trials fail."""

import json
import random
import signal
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

import running
from running import mood_json, prefect_rows, processes_of, wait_until

pytestmark = [pytest.mark.services, pytest.mark.slow]
WORDS = ("train", "finetune", "digits", "--preset", "tiny", "--epochs", "12", "--save-every", "0.5")


def saved_step(home):
    return max(
        (int(p.parent.name) for p in home.glob("store/training/*/*/*/manifest.json")),
        default=0,
    )


def test_a_killed_worker_and_then_driver_cost_only_the_steps_since_the_checkpoint(tmp_path):
    whole = Path(mood_json(tmp_path / "whole", *WORDS)["output"])
    home = tmp_path / "killed"
    process = running.start(home, *WORDS, output=tmp_path / "output")
    try:
        first = wait_until(lambda: saved_step(home))
        started = psutil.Process(process.pid).children(recursive=True)
        (worker,) = [each for each in started if "RayTrainWorker" in " ".join(each.cmdline())]
        worker.kill()
        first = saved_step(home)
        wait_until(lambda: saved_step(home) > first + 50)
    finally:
        process.kill()
    assert process.wait() == -signal.SIGKILL
    wait_until(lambda: not processes_of(home))
    second = saved_step(home)
    resumed = Path(mood_json(home, *WORDS)["output"])
    assert json.loads((resumed / "history.json").read_text())["continued_from"] == second > first
    assert (resumed / "model.safetensors").read_bytes() == (
        whole / "model.safetensors"
    ).read_bytes()


def test_a_search_stops_a_trial_early_and_continues_after_a_kill(tmp_path):
    words = ["tune", "mcf", "digits", "--arch", "wrn-10-1", "--epochs", "16", "--trials", "4"]
    words += ["--batch-size", "32", "--save-every", "1"]
    process = running.start(tmp_path, *words, output=(output := tmp_path / "output"))
    try:
        wait_until(lambda: "epoch 4" in output.read_text() or process.poll() is not None)
    finally:
        process.kill()
    assert process.wait() == -signal.SIGKILL, output.read_text()
    wait_until(lambda: not processes_of(tmp_path))
    started = {path.name for path in tmp_path.glob("store/training/*")}

    summary = mood_json(tmp_path, *words)
    assert min(each["epochs"] for each in summary["trials"]) < summary["best"]["epochs"] == 16
    assert len({each["settings"]["lr"] for each in summary["trials"]}) == 4
    finished = {path.parent.name: path for path in tmp_path.glob("store/networks/*/history.json")}
    assert len(finished.keys() | {path.name for path in tmp_path.glob("store/training/*")}) == 4
    assert any(json.loads(finished[k].read_text())["continued_from"] for k in started & {*finished})


def test_a_failed_trial_ends_as_failed(tmp_path):
    words = "tune", "cross-entropy:optimizer=sgd", "digits", "--preset", "tiny", "--trials", "1"
    done = running.mood(tmp_path, *words, "--lr", "1e30")
    assert (done.returncode, "stopped being finite" in done.stderr) == (2, True)
    runs = running.mlflow_client(tmp_path).search_runs(["1"])
    assert [run.info.status for run in runs] == ["FAILED"] * 2


def test_ten_kills_and_a_second_command_change_nothing(tmp_path):
    words = ["sweep", "digits", "--image-size", "84", "--precision", "float32"]
    expected = mood_json(tmp_path / "whole", *words)
    home, output, moments = tmp_path / "killed", tmp_path / "output", random.Random(0)
    for _ in range(10):
        process = running.start(home, *words, output=output)
        wait_until(
            lambda process=process: "Reading" in output.read_text() or process.poll() is not None
        )
        time.sleep(moments.uniform(0, 16))
        process.kill()
        process.wait()
        wait_until(lambda: not processes_of(home))
    other = running.start(home, *words, output=output)
    found = mood_json(home, *words)
    assert other.wait() == 0
    assert found["mean_auroc"] == pytest.approx(expected["mean_auroc"], abs=1e-4)
    shards = [
        path.parent / "digests.parquet" for path in home.glob("store/features/*/*/manifest.json")
    ]
    assert sum(pq.read_metadata(shard).num_rows for shard in shards) == expected["extracted"]
    assert not prefect_rows(home, "SELECT name FROM flow_run WHERE state_type = 'RUNNING'")
    assert not running.mlflow_client(home).search_runs(["1"], "status = 'RUNNING'")
