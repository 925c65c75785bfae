"""A readout is one file and one line."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from ood_models import OODDetector, features_of
from ood_models.data.packs import pack_encoded
from ood_models.features.extraction import extract, feature_cache, read_features
from ood_models.features.readouts import READOUTS, ForwardPass
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import Runtime
from ood_models.networks.resolve import resolve_network
from ood_models.settings.specs import UserCode
from samples import picture

EXACT = Runtime("cpu", "float32")
FILE = """
from dataclasses import dataclass
import torch
from ood_models.detectors import KNN
from ood_models.features.readouts import Readout

@dataclass
class Turned(Readout):
    turns: int = 1

    def read(self, batch):
        return torch.cat([batch.pooled, batch.run(batch.inputs.rot90(self.turns, (2, 3)))], 1)

class TurnedKNN(KNN):
    readout = f"{__file__}:Turned:turns=2"
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "turned.py").write_text(f"{FILE}# {tmp_path}")
    return path


def test_a_toy_readout_has_its_own_cache_and_shares_the_forward_pass(
    file, backbone, store, monkeypatch
):
    monkeypatch.setitem(READOUTS, "turned", UserCode(str(file), "Turned").load())

    forward, passes = Encoder.forward, []
    monkeypatch.setattr(Encoder, "forward", lambda *given: passes.append(1) or forward(*given))
    network, images = resolve_network(str(backbone)), pack_encoded([picture(0, 0)], store)
    assert extract([images], network, EXACT, store, readouts=["pooled", "turned"]) == 1
    assert len(passes) == 2
    pooled, turned = (
        read_features(images, [network], EXACT, store, each).features.embeddings
        for each in ("pooled", "turned")
    )
    rotated = np.rot90(np.array(Image.open(io.BytesIO(picture(0, 0)))))
    expected = features_of(rotated, backbone=backbone, precision="float32").embeddings
    np.testing.assert_allclose(turned, np.hstack([pooled, expected]), atol=1e-5)
    specs = "turned", "turned:turns=1", "turned:turns=2"
    assert len({feature_cache(store, network, EXACT, spec) for spec in specs}) == 2


def test_two_batches_run_side_by_side():
    both = threading.Barrier(2, timeout=10)
    batches = [ForwardPass(None, lambda inputs: both.wait(), None, ()) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda batch: batch.pooled, batches)) == {0, 1}


def test_a_detector_asks_for_its_readout_when_fitted_and_when_loaded(file, backbone, tmp_path):
    detector = OODDetector(backbone=backbone, detector=f"{file}:TurnedKNN", precision="float32")
    detector.fit([picture(0, seed) for seed in range(20)]).save(tmp_path / "out")
    expected = detector.score(picture(1, 0))
    loaded = OODDetector.load(tmp_path / "out", trust_code=True)
    assert (loaded.score(picture(1, 0)), loaded._saved.detector.fitted_on[1]) == (expected, 96)
