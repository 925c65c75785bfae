"""MLflow runs. Only the explicit client is used: the fluent API loses parents across threads."""

import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mood.infra import workspace
from mood.infra.process import LOOPBACK, Service

if TYPE_CHECKING:
    from mlflow import MlflowClient

LONGEST_VALUE = 6000


def tracking_uri() -> str:
    return (
        os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{workspace.folder('mlflow')}/mlflow.db"
    )


def client() -> "MlflowClient":
    return _client(tracking_uri())


@cache
def _client(uri: str) -> "MlflowClient":
    from mlflow import MlflowClient

    with workspace.lock("mlflow"):  # Two processes that create one database crash each other.
        return MlflowClient(uri)


def _experiment(name: str) -> str:
    mlflow = client()
    with workspace.lock("mlflow"):
        found = mlflow.get_experiment_by_name(name)
        if found is None:
            # A server picks its own place for artifacts; a database would pick ./mlruns.
            served = tracking_uri().startswith(("http", "databricks"))
            place = None if served else workspace.folder("mlflow/artifacts").as_uri()
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return mlflow.create_experiment(name, place, kind)
        if found.lifecycle_stage == "deleted":
            mlflow.restore_experiment(found.experiment_id)
        return found.experiment_id


@dataclass(frozen=True)
class Run:
    """A reference to an MLflow run, usable from any thread."""

    experiment_id: str
    run_id: str

    def log(
        self,
        params: Mapping[str, Any] | None = None,
        metrics: Mapping[str, float] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(time.time() * 1000)
        client().log_batch(
            self.run_id,
            [Metric(_key(key), value, now, 0) for key, value in (metrics or {}).items()],
            [Param(key, _text(value)) for key, value in (params or {}).items()],
            [RunTag(key, _text(value)) for key, value in (tags or {}).items()],
        )

    def log_curves(self, points: Sequence[Mapping[str, float]]) -> None:
        """Each point holds its `step`, and the metrics' values there."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        values = [
            Metric(key, value, now, int(point["step"]))
            for point in points
            for key, value in point.items()
            if key != "step"
        ]
        client().log_batch(self.run_id, values)

    def log_files(self, files: Mapping[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            client().log_artifacts(self.run_id, folder)


@contextmanager
def tracked(name: str, under: Run | str) -> Iterator[Run]:
    """A run in the experiment named `under`, or a child of that run. It ends as the block does."""
    if isinstance(under, Run):
        experiment, tags = under.experiment_id, {"mlflow.parentRunId": under.run_id}
    else:
        experiment, tags = _experiment(under), {}
    tags["mlflow.source.name"] = "mood"
    run = Run(experiment, client().create_run(experiment, tags=tags, run_name=name).info.run_id)
    try:
        yield run
    except Exception as error:
        run.log(tags={"error": error})
        client().set_terminated(run.run_id, "FAILED")
        raise
    except BaseException:
        client().set_terminated(run.run_id, "KILLED")
        raise
    client().set_terminated(run.run_id)


def ui_server(port: int) -> Service:
    client()  # Creates the database, under our lock.
    command = ["mlflow", "server", "--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    artifacts = ["--artifacts-destination", str(workspace.folder("mlflow/artifacts"))]
    return Service("MLflow", command + artifacts, {"MLFLOW_BACKEND_STORE_URI": tracking_uri()})


def _key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


def _text(value: Any) -> str:
    listed = isinstance(value, tuple | list)
    return (", ".join(map(str, value)) if listed else str(value))[:LONGEST_VALUE]
