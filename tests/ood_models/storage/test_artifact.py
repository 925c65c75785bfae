import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ood_models.errors import UserError
from ood_models.storage.artifact import Artifact, MissingArtifact


@pytest.mark.parametrize("name", ["a.json", "manifest.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("[1, 3")])
def test_an_unfinished_or_damaged_artifact_does_not_exist(store, name, damage):
    artifact = Artifact(store, "kind/key")
    artifact.write({"a.json": b"[1, 2]"})
    assert artifact.exists()
    damage(Path(artifact.location(name)))
    assert not artifact.exists()
    with pytest.raises(MissingArtifact):
        artifact.read("a.json")


def test_a_uri_and_a_path_name_the_same_store(tmp_path):
    Artifact((tmp_path / "é store").as_uri(), "k").write({"a.json": b"[1]"})
    assert Artifact(str(tmp_path / "é store"), "k").read_json("a.json") == [1]


def test_writers_of_the_same_artifact_never_expose_half_a_file(store):
    artifact, data = Artifact(store, "k"), bytes(2_000_000)

    def write_then_read(_):
        artifact.write({"big": data})
        return artifact.read("big")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_then_read, range(20))) == {data}


def test_format_1_opens_and_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "a.json").write_bytes(b"[1]")
    files = {"a.json": hashlib.sha256(b"[1]").hexdigest()}
    artifact = Artifact(str(tmp_path.parent), tmp_path.name)
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 1, "files": files}))
    assert artifact.read_json("a.json") == [1]
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 99, "files": files}))
    with pytest.raises(UserError, match="Upgrade"):
        artifact.exists()
