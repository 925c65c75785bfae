"""Running `mood` as a user does, and looking at what it left behind."""

import json
import os
import socket
import sqlite3
import subprocess
import sysconfig
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

MOOD = str(Path(sysconfig.get_path("scripts")) / "mood")


def environment(home, **more):
    return {**os.environ, "MOOD_HOME": str(home), **more}


def mood(home, *arguments, cwd=None, **more):
    command = [MOOD, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(home, **more), cwd=cwd, capture_output=True, text=True, timeout=600
    )


def mood_json(home, *arguments, **more):
    done = mood(home, *arguments, "--json", **more)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def start(home, *arguments, output, **more):
    with output.open("w") as file:
        command = [MOOD, *map(str, arguments)]
        return subprocess.Popen(command, env=environment(home, **more), stdout=file, stderr=file)


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def processes_of(home):
    """Every other live process that was given this workspace."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("MOOD_HOME") == str(home) and process.pid != os.getpid():
                found.append(process)
    return found


def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def prefect_rows(home, query, *values):
    with closing(sqlite3.connect(home / "prefect" / "prefect.db")) as database:
        return database.execute(query, values).fetchall()


def mlflow_client(home):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{home}/mlflow/mlflow.db")


def mlflow_family(home, run_id):
    """A run, and its children by name."""
    client = mlflow_client(home)
    parent = client.get_run(run_id)
    found = client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{run_id}'")
    return parent, {child.info.run_name: child for child in found}
