"""MLflow runs. Only the explicit client is used: the fluent API loses parents across threads."""

import json
import os
import re
import socket
import sqlite3
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mood.infra import workspace
from mood.infra.services.gate import GatedServer
from mood.infra.tracking import links
from mood.infra.workspace.terminal import notify
from ood_models.errors import UserError
from ood_models.storage.artifact import make_key

if TYPE_CHECKING:
    from mlflow import MlflowClient

T = TypeVar("T")
MAX_VALUE_LENGTH, MAX_NAME_LENGTH = 6000, 500
DESCRIPTION = "mlflow.note.content"  # the tag that a page shows as Markdown
MISSING_RUN_ERRORS = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
_untracked_roots: set[str] = set()  # top-level runs under which MLflow has failed
_failed_runs: set[str] = set()


def tracking_uri() -> str:
    """MLFLOW_TRACKING_URI, or else the workspace's SQLite database."""
    return (
        os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{workspace.folder('mlflow')}/mlflow.db"
    )


def client() -> "MlflowClient":
    """This process's client for `tracking_uri()`."""
    return _client(tracking_uri())


@cache
def _client(uri: str) -> "MlflowClient":
    from mlflow import MlflowClient

    with workspace.lock("mlflow"):  # Two processes that create one database crash each other.
        file = workspace.folder("mlflow") / "mlflow.db"
        if uri == f"sqlite:///{file}" and not file.exists():
            # Made under another name, as a kill would leave it half migrated for ever.
            with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
                MlflowClient(f"sqlite:///{scratch}/new.db")
                with closing(sqlite3.connect(f"{scratch}/new.db")) as new:
                    new.execute("VACUUM INTO ?", [f"{scratch}/whole.db"])
                Path(scratch, "whole.db").rename(file)
        return MlflowClient(uri)


def _experiment_id(name: str) -> str:
    """The id of the named experiment, which is created or restored if need be."""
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


class Input(NamedTuple):
    """A set of images, with what a run uses it for."""

    name: str
    purpose: str
    digest: str
    images: int
    folder: str


def prefect_link() -> str:
    """A Markdown link to the current flow run."""
    from prefect.runtime import flow_run

    return f"[Prefect run]({links.prefect_run(flow_run.id)})" if flow_run.id else ""


@dataclass(frozen=True)
class Run:
    """A reference to an MLflow run, usable from any thread."""

    experiment_id: str
    run_id: str
    root_id: str  # the top-level run's

    def url(self, artifact: str = "") -> str:
        """Its page in MLflow's UI, or that of one of its files."""
        path = f"experiments/{self.experiment_id}/runs/{self.run_id}"
        return links.mlflow_page(tracking_uri(), path + f"/artifacts/{artifact}" * bool(artifact))

    def comparison_url(self) -> str:
        """The page that charts the metrics of its experiment's runs."""
        path = f"experiments/{self.experiment_id}/runs"
        return links.mlflow_page(tracking_uri(), path, compareRunsMode="CHART")

    def attempt(self, action: Callable[[], T]) -> T | None:
        """Return `action()`, an MLflow call, or None if it fails: a flow must outlive MLflow.

        After one failure the user is told, and later calls under the same top-level run are
        skipped.
        """
        if self.root_id not in _untracked_roots:
            try:
                return action()
            except Exception as error:  # Each kind of store and server fails in its own way.
                traceback.print_exc()
                _untracked_roots.add(self.root_id)
                notify(f"MLflow failed ({type(error).__name__}). The run goes on without it.")
        return None

    def log(
        self,
        params: Mapping[str, Any] | None = None,
        metrics: Mapping[str, float] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        """Log parameters, metrics and tags in one request. The metrics may hold their `step`."""
        from mlflow.entities import Param, RunTag

        values = _metrics([{"step": 0, **(metrics or {})}])
        settings = [Param(key, _as_text(value)) for key, value in (params or {}).items()]
        labels = [RunTag(key, _as_text(value)) for key, value in (tags or {}).items()]
        self.attempt(lambda: client().log_batch(self.run_id, values, settings, labels))

    def log_curves(self, points: Sequence[Mapping[str, float]]) -> None:
        """Log metrics over time. Each point holds its `step` and the metrics' values there."""
        self.attempt(lambda: client().log_batch(self.run_id, _metrics(points)))

    def log_inputs(self, inputs: Iterable[Input]) -> None:
        """Log the sets of images that it reads as MLflow datasets."""
        from mlflow.entities import Dataset, DatasetInput, InputTag

        listed = [
            DatasetInput(
                Dataset(
                    each.name[:MAX_NAME_LENGTH],
                    each.digest,
                    "local",
                    json.dumps({"uri": each.folder}),
                    profile=json.dumps({"num_rows": each.images}),
                ),
                [InputTag("mlflow.data.context", each.purpose)],
            )
            for each in inputs
        ]
        self.attempt(lambda: client().log_inputs(self.run_id, listed))

    def log_files(self, files: Mapping[str, bytes]) -> None:
        """Log each (file name, content) as an artifact of the run."""
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            self.attempt(lambda: client().log_artifacts(self.run_id, folder))

    def fail(self, error: object) -> None:
        """Make the run end as FAILED, even if its block raises nothing."""
        self.log(tags={"error": error})
        _failed_runs.add(self.run_id)

    def end(self, status: str) -> None:
        """End the run with `status`. If MLflow has failed, save the status to be sent later."""
        self.attempt(lambda: client().set_terminated(self.run_id, status))
        if self.root_id in _untracked_roots:
            with suppress(OSError):
                (_pending_statuses() / self.run_id).write_text(status)
                if self.run_id == self.root_id:
                    send_pending_statuses()


@contextmanager
def tracked(name: str, under: Run | str) -> Iterator[Run]:
    """Open an MLflow run for the block: in the experiment named `under`, or as that run's child.

    It ends as FAILED on an exception, as KILLED on an interrupt, and otherwise as FINISHED.
    """
    from mlflow.exceptions import MlflowException
    from prefect.runtime import flow_run

    def create(experiment: str, **tags: str) -> str:
        tags |= {"mlflow.source.name": "mood", "prefect_flow_run": str(flow_run.id)}
        tags[DESCRIPTION] = prefect_link()
        return client().create_run(experiment, tags=tags, run_name=name).info.run_id

    if isinstance(under, Run):
        parent = {"mlflow.parentRunId": under.run_id}
        run_id = under.attempt(lambda: create(under.experiment_id, **parent))
        run = replace(under, run_id=run_id or uuid.uuid4().hex)
    else:
        try:
            run_id = create(experiment := _experiment_id(under))
        except MlflowException as error:
            traceback.print_exc()
            raise UserError(
                f"Cannot start a run in MLflow at {workspace.without_credentials(tracking_uri())} "
                f"({error.error_code}). Start it, or unset MLFLOW_TRACKING_URI."
            ) from None
        run = Run(experiment, run_id, run_id)
    try:
        yield run
    except Exception as error:
        run.fail(error)
        run.end("FAILED")
        raise
    except BaseException:
        run.end("KILLED")
        raise
    run.end("FAILED" if run.run_id in _failed_runs else "FINISHED")


def _pending_statuses() -> Path:
    """The folder of final statuses not yet sent to this MLflow, in a file for each run id."""
    return workspace.folder(f"mlflow/unended/{make_key(tracking_uri())}")


def send_pending_statuses() -> None:
    """Send the final statuses that MLflow missed. If it still fails, they wait for the next run."""
    for file in _pending_statuses().iterdir():
        try:
            status = file.read_text() or "KILLED"
            client().set_tag(file.name, "tracking", "incomplete")
            client().set_terminated(file.name, status, int(1000 * file.stat().st_mtime))
        except Exception as error:
            # A run that was never made, or has been deleted, needs no end.
            if getattr(error, "error_code", "") not in MISSING_RUN_ERRORS:
                traceback.print_exc()
                return
        file.unlink(missing_ok=True)


def kill_runs_of(flow_run: str) -> None:
    """End the flow run's MLflow run, and its children, if they are still open."""
    mlflow = client()
    experiments = [each.experiment_id for each in mlflow.search_experiments()]
    for run in mlflow.search_runs(experiments, f"tags.prefect_flow_run = '{flow_run}'"):
        below = f"tags.mlflow.parentRunId = '{run.info.run_id}' AND status = 'RUNNING'"
        for each in (*mlflow.search_runs([run.info.experiment_id], below), run):
            if each.info.status == "RUNNING":
                mlflow.set_terminated(each.info.run_id, "KILLED")


def ui_server(listener: socket.socket) -> GatedServer:
    """Start MLflow's server and UI on `listener`, behind token authentication."""
    client()  # Creates the database, under our lock.
    return GatedServer("MLflow", "mood.infra.tracking.mlflow_runs:server_app", listener, {})


def server_app() -> Any:
    """The ASGI app of `mlflow server`, built here as that command cannot put a `Gate` before it."""
    from mlflow.server import constants

    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: tracking_uri(),
        constants.REGISTRY_STORE_URI_ENV_VAR: tracking_uri(),
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
        constants.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: str(workspace.folder("mlflow/artifacts")),
    }
    from mlflow.server.fastapi_app import create_fastapi_app

    return create_fastapi_app()


def _metrics(points: Sequence[Mapping[str, float]]) -> list[Any]:
    """MLflow `Metric` objects from points that each hold a `step` and metric values."""
    from mlflow.entities import Metric

    now = int(time.time() * 1000)
    return [
        Metric(_metric_key(key), value, now, int(point["step"]))
        for point in points
        for key, value in point.items()
        if key != "step"
    ]


def _metric_key(name: str) -> str:
    """The name as a valid MLflow key: a short relative path, with other characters as `_`."""
    parts = (part for part in re.sub(r"[^\w./ -]", "_", name)[-240:].split("/") if part.strip("."))
    return "/".join(parts).lstrip(".")


def _as_text(value: Any) -> str:
    """The value as a parameter's or tag's text, cut to MLflow's limit. Lists are comma-joined."""
    listed = isinstance(value, tuple | list)
    return (", ".join(map(str, value)) if listed else str(value))[:MAX_VALUE_LENGTH]
