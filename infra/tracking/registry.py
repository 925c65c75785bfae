"""MLflow's model registry: giving a logged detector a name, and finding one by it."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mood.infra import workspace
from mood.infra.tracking.mlflow_runs import Run, client, tracking_uri
from mood.infra.tracking.model_logging import about
from ood_models.errors import UserError
from ood_models.serving.saved_detector import ABOUT, REGISTRY, SavedDetector
from ood_models.storage.artifact import make_key


@contextmanager
def _explained(doing: str) -> Iterator[None]:
    """Turn MLflow's errors into one message."""
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        place = workspace.without_credentials(tracking_uri())
        reason = workspace.without_credentials(error.message)
        raise UserError(f"Cannot {doing} in MLflow at {place}: {reason}") from None


def register(run: Run, detector: SavedDetector, model_uri: str, wanted: str) -> str:
    """Make a logged model the next version of `NAME` or `NAME@ALIAS`. Returns its URI."""
    name, _, alias = wanted.partition("@")
    with _explained(f"register {wanted}"):
        mlflow = client()
        with workspace.lock("registry"):
            if not mlflow.search_registered_models(f"name = '{name}'"):
                mlflow.create_registered_model(name)
        model_id = model_uri.removeprefix(REGISTRY)
        # Given the URI, a database's client would look for the model in the working directory.
        source = mlflow.get_logged_model(model_id).artifact_location
        made = mlflow.create_model_version(name, source, run.run_id, model_id=model_id)
        uri = f"{REGISTRY}{name}/{made.version}"
        mlflow.update_model_version(name, made.version, about(detector, uri))
        versions = json.dumps([{"name": name, "version": made.version}])
        mlflow.set_logged_model_tags(model_id, {"mlflow.modelVersions": versions})
        if alias:
            mlflow.set_registered_model_alias(name, alias, made.version)
    return uri


def download(uri: str) -> Path:
    """The workspace's copy of the detector at `models:/NAME@ALIAS`, `…/VERSION` or `models:/ID`."""
    from mlflow.artifacts import download_artifacts

    with _explained(f"find {uri}"):
        mlflow = client()
        name, mark, which = re.split(r"([@/]|$)", uri.removeprefix(REGISTRY), maxsplit=1)
        if which == "latest":
            versions = mlflow.search_model_versions(f"name = '{name}'")
            which = str(max((int(each.version) for each in versions), default=1))
            mark = "/"
        if mark:
            find = mlflow.get_model_version_by_alias if mark == "@" else mlflow.get_model_version
            name = mlflow.get_model_version_download_uri(name, find(name, which).version)
        if "/" not in name.removeprefix(REGISTRY):
            name = mlflow.get_logged_model(name.removeprefix(REGISTRY)).artifact_location
        folder = workspace.folder("models") / make_key(tracking_uri(), name)
        with workspace.lock(f"model-{folder.name}"):
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                    model = download_artifacts(name, dst_path=scratch, tracking_uri=tracking_uri())
                    if not (found := next(Path(model).glob(f"artifacts/*/{ABOUT}"), None)):
                        raise UserError(f"{uri} is a model, but not a detector.")
                    found.parent.rename(folder)
    return folder
