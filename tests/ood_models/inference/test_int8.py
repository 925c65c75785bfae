import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ood_models import OODDetector
from ood_models.features.embeddings import l2_normalise
from ood_models.features.extraction import feature_cache
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import choose_runtime
from ood_models.networks.resolve import resolve_network
from ood_models.serving.saved_detector import SavedDetector
from ood_models.settings import DEFAULT_BACKBONE
from samples import flat_folder, needs_int8, picture

pytestmark = needs_int8
IMAGES = [picture(seed % 3, seed) for seed in range(40)]


@pytest.fixture(scope="module")
def network():
    return resolve_network(DEFAULT_BACKBONE, image_size=112)


@given(st.integers(2, 200), st.integers(0, 99))
def test_spreading_is_a_rotation_that_layer_norm_commutes_with(half, seed):
    from ood_models.inference.openvino_blocks import rotate_channels

    width = 2 * half
    rows = 3 + torch.randn(5, width, generator=torch.Generator().manual_seed(seed))
    norm, rotation = torch.nn.LayerNorm(width), rotate_channels(torch.eye(width))
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(width))
    torch.testing.assert_close(
        norm(rotate_channels(rows)), norm(rows) @ rotation, atol=1e-4, rtol=0
    )
    assert rotation.abs().max() < 2 / width**0.5


def test_features_are_near_the_exact_ones_and_ignore_their_batch(network):
    encoder = Encoder(network, choose_runtime("cpu"))
    together = np.array(list(encoder.embed(IMAGES)))
    using_all_cores = [next(encoder.embed([image])) for image in IMAGES[:3]]
    np.testing.assert_allclose(together[:3], using_all_cores, atol=1e-4)
    np.testing.assert_allclose(together[::-1], list(encoder.embed(IMAGES[::-1])), atol=1e-4)
    exact = np.array(list(Encoder(network, choose_runtime("cpu", "float32")).embed(IMAGES[:6])))
    cosines = (l2_normalise(exact) * l2_normalise(together[:6])).sum(axis=1)
    assert 0.98 < cosines.min() < 0.9999


def test_only_auto_takes_int8_and_only_where_it_was_validated(network, store):
    auto = choose_runtime("cpu")
    exact = choose_runtime("cpu", auto.precision)
    assert (auto.effective_precision(network), exact.effective_precision(network)) == (
        "int8",
        auto.precision,
    )
    assert feature_cache(store, network, auto) != feature_cache(store, network, exact)
    odin = "perturbed:epsilon=0.001,temperature=1000"
    assert feature_cache(store, network, auto, odin) == feature_cache(store, network, exact, odin)
    for other in (
        replace(network, fingerprint="fine-tuned"),
        resolve_network(DEFAULT_BACKBONE, image_size=56),
    ):
        assert feature_cache(store, other, auto) == feature_cache(store, other, exact)


def test_a_saved_detector_keeps_int8(tmp_path, store):
    normal = flat_folder(tmp_path / "normal", 0, 30)
    detector = OODDetector(image_size=112, device="cpu").fit(normal)
    detector.save(tmp_path / "detector")
    assert SavedDetector.load(tmp_path / "detector").precision == "int8"
    OODDetector.load(tmp_path / "detector").save(tmp_path / "again")
    found = OODDetector.load(tmp_path / "again").score(IMAGES[:6])
    np.testing.assert_array_equal(found, detector.score(IMAGES[:6]))


def test_pytorch_alone_extracts_where_openvino_is_missing(network, monkeypatch):
    elsewhere = choose_runtime("cpu")
    rounded = list(Encoder(network, elsewhere).embed(IMAGES[:2]))
    for name in ("openvino", "ood_models.inference.openvino_blocks"):
        monkeypatch.setitem(sys.modules, name, None)
    assert choose_runtime("cpu", "int8").effective_precision(network) != "int8"
    found = list(Encoder(network, elsewhere).embed(IMAGES[:2]))
    assert (l2_normalise(np.array(found)) * l2_normalise(np.array(rounded))).sum(
        axis=1
    ).min() > 0.98


def test_openvinos_telemetry_is_never_loaded(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('loaded')")
    stand_in = os.environ | {"PYTHONPATH": str(tmp_path)}
    script = "import ood_models.inference.openvino_blocks"
    assert subprocess.run([sys.executable, "-c", script], env=stand_in).returncode == 0
