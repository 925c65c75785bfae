"""Two workers contrast their images with each other's."""

import subprocess
import sys

import pytest
import torch

WORKER = """
import sys, torch
from dataclasses import replace
from ood_models.networks.architectures import create
from ood_models.networks.resolve import untrained_network
from ood_models.settings.recipes import make_recipe

folder, rank, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
if count > 1:
    store = torch.distributed.FileStore(f"{folder}/meet", count)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=count)
torch.manual_seed(0)
network, found = replace(untrained_network("vit-1-32"), classes=("a", "b")), {}
pixels, labels = 255 * torch.rand(8, 5, 3, 32, 32), torch.tensor([0, 0, 1, 1, 0])
for name in "csi", "csi-labelled":
    backbone = create(network.architecture, network.model_args | {"num_classes": 0})
    recipe = make_recipe(name)
    made = recipe.objective(network, backbone, recipe.options).train()
    made(pixels[:, rank::count].flatten(0, 1), labels[rank::count], 0)["loss"].sum().backward()
    found[name] = backbone.patch_embed.proj.weight.grad
torch.save(found, f"{folder}/{rank}-{count}.pt")
"""


@pytest.mark.slow
def test_unequal_shares_give_the_gradient_of_the_whole_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    places = ("0", "1"), ("0", "2"), ("1", "2")
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, tmp_path, *each]) for each in places]
    assert [each.wait(300) for each in workers] == [0, 0, 0]
    whole, first, second = (torch.load(tmp_path / f"{rank}-{count}.pt") for rank, count in places)
    for name, expected in whole.items():
        torch.testing.assert_close(first[name] + second[name], expected, atol=1e-3, rtol=1e-3)
