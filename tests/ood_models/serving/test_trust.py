"""No name in a stored file runs code, or reaches outside its folder, unless the user agrees."""

import json
import shutil
from pathlib import Path

import pytest

from ood_models import OODDetector
from ood_models.errors import UserError
from ood_models.networks.network import Network
from ood_models.networks.resolve import resolve_network
from ood_models.serving.export import export
from ood_models.storage.artifact import Artifact

STORED = Path(__file__).parents[2] / "formats/1"
NAMES = [
    "torchvision.models:x.py:f",
    "x.py:f",
    "code/../x.py:f",
    "x:f",
    "torchvision.models:resnet18.py:f",
    "torchvision.models:get_model",
]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """A copy of the stored files, among Python files that leave a mark if they are run."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for folder in tmp_path, tmp_path / "detector":
        for name in "x.py", "torchvision.models:x.py":
            (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    yield
    assert not (tmp_path / "ran").exists()


def edit(folder, name, **changes):
    artifact = Artifact.at(folder)
    files = {each: artifact.read(each) for each in artifact.names()}
    old = json.loads(files[name])
    new = [old[0] | changes] if isinstance(old, list) else old | changes
    artifact.write(files | {name: json.dumps(new).encode()})


@pytest.mark.parametrize("name", NAMES)
def test_an_architecture_that_is_code_needs_trust(name):
    edit("detector/network-0", "network.json", architecture=name)
    with pytest.raises(UserError, match="--trust-code"):
        OODDetector.load("detector")
    with pytest.raises(UserError, match="never runs"):
        resolve_network("detector/network-0")
    run = Artifact.at("store") / "runs/sample"
    (network,) = run.read_json("fitted.json")[0]["networks"]
    edit(run.location(), "fitted.json", networks=[network | {"architecture": name}])
    with pytest.raises(UserError, match="--trust-code"):
        export(run, None, None, None)


@pytest.mark.parametrize("name", NAMES)
def test_a_detector_that_is_code_needs_trust(name):
    edit("detector", "detector.json", detector=name)
    edit("store/runs/sample", "fitted.json", detector=name)
    with pytest.raises(UserError, match=r"--trust-code|Unknown detector"):
        OODDetector.load("detector")
    with pytest.raises(UserError, match=r"--trust-code|Unknown detector"):
        export(Artifact.at("store") / "runs/sample", None, None, None)


def test_a_stored_option_cannot_make_a_readout_name_code():
    edit("detector", "detector.json", detector="odin")
    edit("detector/state", "detector.json", options={"epsilon": "x.py:f"})
    with pytest.raises(UserError, match="--trust-code"):
        OODDetector.load("detector")


def test_even_trusted_code_must_be_the_folders_own():
    edit("detector", "detector.json", detector="../x.py:f")
    with pytest.raises(UserError, match="outside its own folder"):
        OODDetector.load("detector", trust_code=True)


def test_a_stored_model_cannot_be_made_to_open_another_file():
    edit("detector/network-0", "network.json", model_args={"checkpoint_path": "x.pth"})
    with pytest.raises(UserError, match="checkpoint_path"):
        OODDetector.load("detector")
    edit("store/runs/sample", "fitted.json", state="../detector/state")
    with pytest.raises(UserError, match="points outside"):
        export(Artifact.at("store") / "runs/sample", None, None, None)


def test_a_network_cannot_claim_anothers_cached_features():
    own = Network.load(Artifact.at("detector/network-0")).fingerprint
    edit("detector/network-0", "network.json", fingerprint="another")
    assert Network.load(Artifact.at("detector/network-0")).fingerprint == own
