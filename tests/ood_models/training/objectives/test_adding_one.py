"""An objective is one file and one line."""

import pytest

from ood_models.data.packs import pack_encoded
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.networks.resolve import random_network, untrained_network
from ood_models.settings.recipes import OBJECTIVES, make_recipe
from ood_models.training.job import Job
from ood_models.training.loop import train
from samples import picture

FILE = """
from dataclasses import dataclass
import torch
from ood_models.training.objectives.base import Objective

class Agreement(Objective):
    views = 2

    @dataclass(frozen=True, kw_only=True)
    class Options(Objective.Options):
        pull: float = 1.0

    def __init__(self, network, backbone, options):
        super().__init__(network, backbone, options)
        self.level = torch.nn.Parameter(torch.zeros(()))

    def forward(self, pixels, labels, done):
        first, second = self.features(pixels).chunk(2)
        gap = (first - second).square().mean(1)
        loss = self.options.pull * gap + (self.level - 1) ** 2
        return {"loss": loss, "gap": gap, "level": self.level.expand_as(gap)}

    def own_optimizers(self):
        return [torch.optim.SGD([self.level], 0.5)]
"""


def test_a_toy_objective_has_options_views_and_an_optimiser(tmp_path, store, monkeypatch):
    (file := tmp_path / "agreement.py").write_text(FILE)
    monkeypatch.setitem(OBJECTIVES, "agreement", f"{file}:Agreement")

    recipe = make_recipe("agreement:pull=2,epochs=10", schedule="tiny")
    images = pack_encoded([picture(n % 3, n) for n in range(32)], store)
    network = random_network(untrained_network("vit-1-32"), 0, store)
    train(job := Job.of(recipe, network, images, images, store, Runtime("cpu", "float32")))
    first, *_, last = job.points()
    assert 0 < last["gap"] < first["gap"] / 2
    assert (last["level"], last["loss"]) == pytest.approx((1, 2 * last["gap"]), abs=1e-5)
    assert Network.load(job.result).head() is None
