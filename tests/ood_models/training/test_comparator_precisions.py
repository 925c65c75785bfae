"""Each comparator trains in 16 bits and on a GPU, and is then read as in float32 on the CPU."""

import numpy as np
import pytest
import torch

from ood_models.data.split import hold_out
from ood_models.detectors import make_detector
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.networks.resolve import random_network, untrained_network
from ood_models.settings.comparators import COMPARATORS
from ood_models.settings.recipes import Situation, make_recipe
from ood_models.training.job import Job
from ood_models.training.loop import train
from samples import class_folders, read_class_folders

GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
RUNTIMES = [
    pytest.param("cpu", "bfloat16", marks=pytest.mark.slow),
    *(pytest.param("cuda", each, marks=GPU) for each in ("float32", "bfloat16", "float16")),
]


@pytest.mark.parametrize(("device", "precision"), RUNTIMES)
@pytest.mark.parametrize("name", COMPARATORS)
def test_training_and_readout(name, device, precision, tmp_path, store):
    images = read_class_folders(class_folders(tmp_path, "ab", train=10, test=0) / "train")
    network = random_network(untrained_network(COMPARATORS[name].architecture("tiny")), 0, store)
    kept, held_out = hold_out(images, 0, 0.8)
    recipe, runtime = make_recipe(name, Situation("tiny")), Runtime(device, precision)
    train(job := Job.of(recipe, network, kept, held_out, store, runtime))
    encoders = (
        Encoder(Network.load(job.result), each, readouts=[make_detector(name).readout])
        for each in (runtime, Runtime("cpu", "float32"))
    )
    found, exact = (np.array(list(each.embed(held_out.encoded()))) for each in encoders)
    assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)
