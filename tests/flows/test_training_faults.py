"""Killing a training run's processes, by id."""

import json
import signal
from pathlib import Path

import psutil
import pytest

import running
from running import mood_json, processes_of, wait_until

pytestmark = [pytest.mark.services, pytest.mark.slow]
WORDS = ("train", "finetune", "digits", "--preset", "tiny", "--epochs", "12", "--save-every", "0.5")


def saved_step(home):
    return max(
        (int(p.parent.name) for p in home.glob("store/training/*/checkpoints/*/manifest.json")),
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
