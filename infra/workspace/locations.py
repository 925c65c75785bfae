"""Where a named dataset and a run's results are kept."""

from mood.infra import workspace
from mood.infra.workspace.terminal import progress
from ood_models.data.datasets import Source, locate
from ood_models.settings import NetworkSettings
from ood_models.storage.artifact import Artifact


def find_data(name: str, settings: NetworkSettings) -> Source:
    """Resolve a dataset's name or path. Downloads go to the workspace's `datasets` folder."""
    return locate(name, workspace.folder("datasets"), settings.imagenet, progress)


def run_folder(run_id: str) -> Artifact:
    """The folder of the artifact store that holds a run's results."""
    return Artifact(workspace.storage(), f"runs/{run_id}")
