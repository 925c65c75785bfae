from dataclasses import replace

import pytest

from ood_models.data.split import hold_out
from ood_models.inference.runtime import Runtime
from ood_models.networks.resolve import random_network, untrained_network
from ood_models.settings.recipes import make_recipe
from ood_models.training import loop
from ood_models.training.job import Job
from ood_models.training.learner import Learner
from samples import class_folders, read_class_folders


def test_a_checkpoint_between_two_points_of_the_curve_continues_exactly(tmp_path, monkeypatch):
    images = hold_out(read_class_folders(class_folders(tmp_path, train=28) / "train"), 0, 0.95)
    network = random_network(untrained_network("wrn-10-1"), 0, str(tmp_path))
    recipe, runtime = make_recipe("mnc:dropout=0.3", schedule="tiny"), Runtime("cpu", "float32")
    whole, stopped = (
        replace(Job.of(recipe, network, *images, str(tmp_path / name), runtime), save_every=0)
        for name in ("whole", "stopped")
    )
    monkeypatch.setattr(loop, "POINTS", 1)
    loop.train(whole)
    update = Learner.update

    def dies(self, batch, size, step, steps):
        if step == 2:
            raise KeyboardInterrupt
        return update(self, batch, size, step, steps)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "update", dies)
        loop.train(stopped)
    loop.train(stopped)
    assert (
        stopped.result.read_json("history.json")["continued_from"]
        == 2
        < stopped.result.read_json("history.json")["points"][0]["step"]
    )
    assert stopped.result.read("model.safetensors") == whole.result.read("model.safetensors")
