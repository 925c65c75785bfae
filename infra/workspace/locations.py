"""Where the workspace has a named dataset, and a run's results."""

from mood.infra import workspace
from mood.infra.workspace.terminal import progress
from ood_models.data.datasets import Source, locate
from ood_models.settings import Settings
from ood_models.storage.artifact import Artifact


def find_data(name: str, settings: Settings) -> Source:
    return locate(name, workspace.folder("datasets"), settings.imagenet, progress)


def run_folder(run_id: str) -> Artifact:
    return Artifact(workspace.storage(), f"runs/{run_id}")
