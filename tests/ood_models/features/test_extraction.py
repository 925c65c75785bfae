from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ood_models.data.datasets import locate, open_dataset
from ood_models.data.imageset import ImageSet
from ood_models.detectors import make_detector
from ood_models.errors import UserError
from ood_models.evaluation.metrics import auroc
from ood_models.features import extraction
from ood_models.features.cache import FeatureCache
from ood_models.features.extraction import extract, feature_cache
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import Runtime, choose_runtime
from ood_models.networks.resolve import resolve_network
from ood_models.settings import DEFAULT_BACKBONE
from ood_models.storage import spill
from ood_models.storage.artifact import Artifact
from samples import (
    SHARED,
    class_folders,
    encode,
    needs_real_data,
    picture,
    read_class_folders,
    tiny_backbone,
)

EXACT = Runtime("cpu", "float32")


@pytest.fixture
def network(backbone):
    return resolve_network(str(backbone))


@pytest.fixture
def folder(tmp_path):
    return class_folders(tmp_path / "data", test=1) / "train"


def cached(images, network, store, runtime=EXACT):
    extract([images], network, runtime, store)
    return feature_cache(store, network, runtime).read(images)


def test_an_image_is_extracted_once_wherever_it_lies(folder, network, store):
    (folder / "red/copy.png").write_bytes((folder / "red/0000.png").read_bytes())
    assert extract([read_class_folders(folder)] * 2, network, EXACT, store) == 72
    moved = folder.rename(folder.with_name("moved"))
    assert extract([read_class_folders(moved)], network, EXACT, store) == 0
    (moved / "red/0001.png").write_bytes(picture(0, 777))
    images = read_class_folders(moved)
    assert extract([images], network, EXACT, store) == 1
    direct = list(Encoder(network, EXACT).embed(images.encoded()))
    np.testing.assert_allclose(
        cached(images, network, store).features.embeddings, direct, atol=1e-5
    )


def test_whatever_changes_the_features_changes_the_key(network, backbone, store, tmp_path):
    def prepared(**changes):
        return replace(network, preprocessing=replace(network.preprocessing, **changes))

    networks = [
        network,
        resolve_network(str(tiny_backbone(tmp_path / "other", seed=1))),
        resolve_network(str(backbone), image_size=48),
        prepared(interpolation="bilinear"),
        prepared(crop=True),
    ]
    caches = {feature_cache(store, each, EXACT) for each in networks}
    assert len(caches | {feature_cache(store, network, Runtime("cpu", "bfloat16"))}) == 6
    copy = resolve_network(str(tiny_backbone(tmp_path / "copy")))
    assert feature_cache(store, copy, EXACT) == feature_cache(store, network, EXACT)


def test_an_interrupted_run_continues(folder, network, store):
    @contextmanager
    def interrupt_at_30(description, total):
        steps = iter(range(1, total))

        def advance(_):
            if next(steps) == 30:
                raise KeyboardInterrupt

        yield advance

    images = read_class_folders(folder)
    with pytest.raises(KeyboardInterrupt):
        extract([images], network, EXACT, store, interrupt_at_30)
    assert extract([images], network, EXACT, store) == 42


def test_only_a_damaged_shard_is_extracted_again(folder, network, store, monkeypatch):
    monkeypatch.setattr(extraction, "SHARD_ROWS", 12)
    images = read_class_folders(folder)
    before = cached(images, network, store).features.embeddings
    next(Path(store).rglob("features.parquet")).write_bytes(b"damaged")
    assert extract([images], network, EXACT, store) == 12
    np.testing.assert_allclose(
        cached(images, network, store).features.embeddings, before, atol=1e-5
    )


def test_bad_files_are_named_and_other_rows_stay_aligned(folder, network, store, tmp_path):
    clean = cached(read_class_folders(folder), network, str(tmp_path / "clean"))
    jpeg = encode(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8), "JPEG")
    (folder / "blue/0003a.jpg").write_bytes(jpeg[: len(jpeg) // 2])
    (folder / "green/0007a.png").write_bytes(b"")
    (folder / "red/0000a.png").symlink_to("nowhere")
    found = cached(read_class_folders(folder), network, store)
    assert {name: why.split(":")[0] for name, why in found.unreadable.items()} == {
        "train/blue/0003a.jpg": "damaged image",
        "train/green/0007a.png": "empty file",
        "train/red/0000a.png": "cannot be opened",
    }
    assert list(found.images.ids) == list(clean.images.ids)
    np.testing.assert_allclose(found.features.embeddings, clean.features.embeddings, atol=1e-5)


def test_a_file_edited_mid_run_cannot_poison_the_cache(folder, network, store):
    images = read_class_folders(folder)
    assert images.fingerprint
    (folder / "red/0000.png").write_bytes(picture(1, 777))
    with pytest.raises(UserError, match=r"red/0000\.png changed"):
        extract([images], network, EXACT, store)


@needs_real_data
@pytest.mark.slow
def test_fewer_images_than_dimensions_on_real_features(store):
    data = open_dataset(locate(str(SHARED / "cifar100"), SHARED), "standard")
    network, runtime = resolve_network(DEFAULT_BACKBONE), choose_runtime()
    train = cached(data.train.only(["trees"]).first_per_class(250), network, store, runtime)
    test = cached(data.test.first_per_class(12), network, store, runtime)
    scores = make_detector("mahalanobis").fit(train.features).score(test.features)
    is_tree = test.images.labels == test.images.classes.index("trees")
    assert train.features.embeddings.shape == (250, 384)
    assert auroc(scores[is_tree], scores[~is_tree]) > 0.97


def test_features_too_large_for_memory_give_the_same_scores(store, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(5000, 8)).astype("f4")
    names = np.array([str(n) for n in range(5000)], dtype=object)
    images = ImageSet(
        names, np.arange(5000) % 3, ("a", "b", "c"), (), *[np.arange(5000)] * 2, names
    )
    cache = FeatureCache(Artifact(store, "features"))
    cache.add(list(names[::-1]), list(rows[::-1]))
    whole = cache.read(images).features
    monkeypatch.setattr(spill, "LARGEST_IN_MEMORY", 100_000)
    spilled = cache.read(images).features
    assert not isinstance(spilled.embeddings, np.ndarray)
    scores = [
        make_detector("class-mahalanobis").fit(f.take(np.arange(1, 5000))).score(f)
        for f in (whole, spilled)
    ]
    np.testing.assert_array_equal(*scores)
