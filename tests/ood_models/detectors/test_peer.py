"""pytorch-ood as an independent check, on a real classifier's features of real images."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from pytorch_ood import detector as peer
from scipy.stats import spearmanr

from ood_models.data.datasets import locate, open_dataset
from ood_models.detectors import make_detector
from ood_models.features.extraction import extract, read_features
from ood_models.inference.runtime import Runtime
from ood_models.networks.classifier import import_classifier
from ood_models.networks.preprocessing import Preprocessing
from ood_models.networks.weights import WEIGHTS, hub_file
from ood_models.progress import silent

NAME, EXACT = "resnet18.a1_in1k", Runtime("cpu", "float32")
STEPS = Preprocessing(64, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    data, store = open_dataset(locate("digits", folder)), str(folder / "store")
    weights = str(hub_file(f"timm/{NAME}", WEIGHTS, silent))
    network = import_classifier(NAME, weights, STEPS, list(map(str, range(1000))), store)
    images = data.test.first_per_class(10)

    def features(images, network, readout="pooled"):
        extract([images], network, EXACT, store, readouts=[readout])
        return read_features(images, [network], EXACT, store, readout).features

    return SimpleNamespace(
        train=features(data.train, network),
        test=features(images, network),
        moved=features(images, network, make_detector("odin").readout),
        model=timm.create_model(NAME, pretrained=True).eval(),
        inputs=STEPS.normalise(STEPS.read(images.encoded())[0]),
    )


def assert_same_order(ours, theirs):
    assert spearmanr(ours, theirs.detach().numpy()).statistic >= 0.999


def test_the_head_on_stored_features_gives_the_models_own_logits(real):
    np.testing.assert_allclose(real.test.logits, real.model(real.inputs).detach(), atol=1e-4)


@pytest.mark.parametrize("name", ["energy", "max-logit", "react", "ash", "scale", "grad-norm"])
def test_scores_of_the_whole_model(real, name):
    model = real.model

    def maps(images):
        return model.forward_features(images).mean((2, 3), keepdim=True)

    def head(pooled):
        return model.fc(pooled.flatten(1))

    limit = float(np.percentile(real.train.embeddings, 90))
    theirs = {
        "energy": peer.EnergyBased(model),
        "max-logit": peer.MaxLogit(model),
        "react": peer.ReAct(maps, head, threshold=limit),
        "ash": peer.ASH(maps, head, percentile=0.9),
        "scale": peer.SCALE(maps, head, percentile=0.85),
        "grad-norm": peer.GradNorm(model, lambda name: name == "fc.weight"),
    }[name]
    assert_same_order(make_detector(name).fit(real.train).score(real.test), theirs(real.inputs))


def test_msp(real):
    logits = real.model(real.inputs).double()  # In float32 the most confident images tie at 1.
    ours = make_detector("msp").fit(real.train).score(real.test)
    assert_same_order(ours, peer.MaxSoftmax.score(logits))


def test_odin(real):
    ours = make_detector("odin").fit(real.moved).score(real.moved)
    # At this temperature, float32 cannot tell a thousand classes' probabilities apart.
    theirs = peer.ODIN(real.model.double(), norm_std=list(STEPS.std))(real.inputs.double())
    real.model.float()
    assert_same_order(ours, theirs)


@pytest.mark.parametrize("name", ["knn", "vim", "class-mahalanobis", "relative-mahalanobis"])
def test_scores_of_features(real, name):
    train, test = real.train, real.test
    if "mahalanobis" in name:  # Theirs has no answer for a singular covariance.
        live = np.argsort(train.embeddings.std(axis=0))[-128:]
        train, test = (replace(f, embeddings=f.embeddings[:, live]) for f in (train, test))
    spec, theirs = {
        "knn": ("knn:k=5", peer.KNN(None, k=5)),
        "vim": ("vim:dimensions=64", peer.ViM(None, 64, real.model.fc.weight, real.model.fc.bias)),
        "class-mahalanobis": (f"{name}:shrinkage=0,normalise=false", peer.Mahalanobis(None)),
        "relative-mahalanobis": (f"{name}:shrinkage=0,normalise=false", peer.RMD(None)),
    }[name]
    theirs.fit_features(torch.tensor(train.embeddings), torch.tensor(train.labels))
    expected = theirs.predict_features(torch.tensor(test.embeddings))
    assert_same_order(make_detector(spec).fit(train).score(test), expected)
