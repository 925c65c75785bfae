import os
import tempfile

import pytest
from hypothesis import settings

import mood.infra  # noqa: F401  Switches telemetry off before any test imports a service's client.
import samples

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# No test may reach the developer's own workspace or servers.
for name in (
    "MOOD_STORAGE",
    "PREFECT_API_URL",
    "PREFECT_API_AUTH_STRING",
    "MLFLOW_TRACKING_URI",
    "RAY_ADDRESS",
):
    os.environ.pop(name, None)
os.environ["GOMP_SPINCOUNT"] = "10000"  # Two test processes share the cores.
_scratch = tempfile.TemporaryDirectory(prefix="mood-tests-")
os.environ["MOOD_HOME"] = os.environ["PREFECT_HOME"] = _scratch.name


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return samples.tiny_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture(scope="module")
def services():
    """One Prefect server, and one Ray head once it is needed, for a module's flows."""
    from mood.infra.cluster import remote
    from mood.infra.services import prefect_server

    with prefect_server.prefect_api(), remote.session():
        yield
