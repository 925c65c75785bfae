import os
from pathlib import Path

import pytest

from mood.infra import workspace
from mood.infra.cluster import ray_head
from ood_models.errors import UserError


def test_credentials_stay_out_of_what_is_recorded(monkeypatch):
    assert (
        workspace.without_credentials("postgresql://me:p@ss@db:5432/x?password=y")
        == "postgresql://db:5432/x"
    )
    monkeypatch.setenv("MOOD_STORAGE", "s3://key:hidden@bucket/mood")
    with pytest.raises(UserError, match="AWS_SECRET_ACCESS_KEY") as error:
        workspace.storage()
    assert "hidden" not in str(error.value)


def test_folders_that_were_open_to_others_are_closed(tmp_path, monkeypatch):
    monkeypatch.setenv("MOOD_HOME", str(tmp_path))
    for name in ("mlflow", "store"):
        (tmp_path / name).mkdir(0o755)
    workspace.folder("mlflow/artifacts"), workspace.storage()
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o700] * 2


def test_ray_finds_the_file_that_stops_its_cloud_probe(monkeypatch):
    from ray._common.usage import usage_lib

    probes = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: probes.append(1))
    settings = ray_head.head_settings()
    monkeypatch.setenv("HOME", settings["HOME"])
    usage_lib.get_cluster_config_to_report(str(Path("~/ray_bootstrap_config.yaml").expanduser()))
    assert not probes
    assert Path(settings["HOME"]).is_relative_to(workspace.home())
    assert Path(settings["RAY_AUTH_TOKEN_PATH"]).stat().st_mode & 0o077 == 0
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
