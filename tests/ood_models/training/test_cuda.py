"""Training, extraction and scoring on a GPU, against the same on the CPU. Skipped without one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load

from ood_models import OODDetector
from ood_models.data.split import hold_out
from ood_models.detectors import make_detector
from ood_models.features.embeddings import l2_normalise
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.networks.resolve import random_network, untrained_network
from ood_models.settings.recipes import make_recipe
from ood_models.training import batches
from ood_models.training.job import Job
from ood_models.training.learner import Learner
from ood_models.training.loop import train
from samples import class_folders, flat_folder, read_class_folders

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PRECISIONS = ("float32", "bfloat16", "float16")
SGD = "optimizer=sgd,lr=0.05,dropout=0.3"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return read_class_folders(class_folders(tmp_path_factory.mktemp("data"), train=28) / "train")


@pytest.fixture
def job(images, store):
    def make(spec, arch, precision="bfloat16", store=store, **more):
        network = random_network(untrained_network(arch), 0, store)
        recipe, runtime = make_recipe(spec, schedule="tiny"), Runtime("cuda", precision)
        return Job.of(recipe, network, *hold_out(images, 0, 0.95), store, runtime, **more)

    return make


def weights(job):
    train(job)
    return load(job.result.read("model.safetensors"))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("spec", "arch"),
    [
        ("finetune:epochs=9,augment=resized-crop,drop_path=0.1,recompute=true", "vit-2-32"),
        (f"mnc:epochs=15,{SGD}", "wrn-10-1"),
    ],
)
def test_a_network_learns_and_is_read_as_on_the_cpu(job, images, spec, arch, precision):
    train(made := job(spec, arch, precision))
    assert made.points()[-1]["held_out_accuracy"] > 0.9
    for readout in "pooled", make_detector("odin").readout:
        encoders = (
            Encoder(Network.load(made.result), runtime, 8, [readout])
            for runtime in (made.runtime, Runtime("cpu", "float32"))
        )
        found, exact = (np.array(list(each.embed(images.encoded()))) for each in encoders)
        assert (l2_normalise(found) * l2_normalise(exact)).sum(axis=1).min() > 0.999
        assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(exact), rel=0.02)


def test_masked_tokens_are_learned_from_streamed_images(job, monkeypatch):
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    train(tokens := job("tokenizer:epochs=15,augment=none", "vit-2-32"))
    train(masked := job("pretrain:epochs=15,augment=none", "vit-2-32", tokenizer=tokens.result))
    last = masked.points()[-1]
    assert last["held_out_accuracy"] > last["held_out_commonest_token"] + 0.2


@pytest.mark.parametrize("precision", PRECISIONS[1:])
@pytest.mark.parametrize(
    ("spec", "arch"),
    [(f"mnc:epochs=3,{SGD}", "wrn-10-1"), ("finetune:epochs=3,drop_path=0.3", "vit-2-32")],
)
def test_a_stopped_run_continues(job, spec, arch, precision, tmp_path, monkeypatch):
    whole = weights(job(spec, arch, precision, str(tmp_path / "other")))
    stopped, update = replace(job(spec, arch, precision), save_every=0), Learner.update

    def dies(self, batch, whole, step, steps):
        if step == 7:
            raise KeyboardInterrupt
        return update(self, batch, whole, step, steps)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "update", dies)
        train(stopped)
    torch.testing.assert_close(weights(stopped), whole)
    assert stopped.result.read_json("history.json")["continued_from"] == 7


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_detector_from_a_gpu_scores_alike_on_the_cpu(backbone, tmp_path, precision):
    normal, other = flat_folder(tmp_path / "normal", 0, 40), flat_folder(tmp_path / "other", 1, 5)
    fitted = OODDetector(backbone=backbone, device="cuda", precision=precision).fit(normal)
    fitted.save(folder := tmp_path / "detector")
    assert fitted.predict(other).all()
    for device in "cuda", "cpu":
        found = OODDetector.load(folder, device=device).score(other)
        assert found == pytest.approx(fitted.score(other), rel=0.1)
