"""Losses, masks and augmentation against their definitions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from torch import nn

from ood_models.errors import UserError
from ood_models.networks.architectures import create
from ood_models.networks.preprocessing import Preprocessing
from ood_models.networks.resolve import random_network, untrained_network
from ood_models.settings.recipes import Situation, make_recipe
from ood_models.training.augment import augment
from ood_models.training.objectives.masked_tokens import MaskedTokens, block_masks
from ood_models.training.objectives.tokenizer import Tokenizer

LABELS = torch.tensor([0, 1, 1, 2])
PIXELS = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0)) * 255


def objective(spec):
    torch.manual_seed(0)
    network = replace(untrained_network("wrn-10-1"), classes=("a", "b", "c"))
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 5))
    recipe = make_recipe(spec)
    made = recipe.objective(network, backbone, recipe.options)
    rows = backbone(network.preprocessing.normalise(PIXELS)).detach().numpy()
    return made, rows, made.head.arrays().logits(rows)


def nll(logits):
    return -log_softmax(logits, axis=1)[range(4), LABELS]


def assert_loss(made, expected, done=0.0):
    np.testing.assert_allclose(made(PIXELS, LABELS, done)["loss"].detach(), expected, atol=1e-4)


def test_smoothed_focal_and_logit_norm_losses():
    made, _, logits = objective("finetune")
    assert_loss(made, 0.9 * nll(logits) - 0.1 * log_softmax(logits, axis=1).mean(axis=1))
    made, _, logits = objective("mcf")
    assert_loss(made, (1 - np.exp(-nll(logits))) ** 2 * nll(logits))
    made, _, logits = objective("logit-norm")
    assert_loss(made, nll(logits / np.linalg.norm(logits, axis=1, keepdims=True) / 0.04))


@pytest.mark.parametrize(("epoch", "omega"), [(59, 0), (60, 0.001), (80, 0.005)])
def test_center_loss_and_its_centres(epoch, omega):
    made, rows, logits = objective("mnc")
    before = made.centres.detach().numpy().copy()
    gaps = 40 * rows / np.linalg.norm(rows, axis=1, keepdims=True) - before[LABELS]
    assert_loss(made, nll(logits) + omega * (gaps**2).sum(axis=1), epoch / 200)
    made(PIXELS, LABELS, epoch / 200)["loss"].mean().backward()
    made.own_optimizers()[0].step()
    np.add.at(before, LABELS.numpy(), 0.5 * 2 * gaps / 4 * (omega > 0))
    np.testing.assert_allclose(made.centres.detach(), before, atol=1e-4)


@given(st.integers(4, 16), st.floats(0.1, 0.75))
def test_masks_hide_the_same_count_of_distinct_patches(grid, ratio):
    masks = block_masks(5, grid, ratio, torch.device("cpu"))
    assert {len(set(row.tolist())) for row in masks} == {round(ratio * grid**2)}


def test_masks_are_blocks():
    torch.manual_seed(0)
    masks = block_masks(200, 14, 0.4, torch.device("cpu"))
    hidden = torch.zeros(200, 196).scatter(1, masks, 1).view(200, 14, 14)
    beside_another = (hidden[..., 1:] * hidden[..., :-1]).sum() / hidden[..., 1:].sum()
    assert beside_another > 0.75  # Independent patches would give 0.4.


def test_the_backbone_never_sees_a_masked_patch(store):
    network = random_network(untrained_network("vit-2-32"), 0, store)
    made = MaskedTokens(network, network.build(), MaskedTokens.Options(), Tokenizer(4, 16))
    pixels = PIXELS.clone()
    made(pixels.requires_grad_(), LABELS, 0)["loss"].sum().backward()
    unseen = (pixels.grad.abs().view(4, 3, 8, 4, 8, 4).sum((1, 3, 5)) == 0).sum((1, 2))
    assert unseen.tolist() == [26] * 4


def test_shift_is_a_flip_and_a_padded_crop():
    torch.manual_seed(0)
    image = PIXELS[:1].byte()
    padded = nn.functional.pad(image[0], [4] * 4).float()
    crops = [padded[:, y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    possible = {each.numpy().tobytes() for crop in crops for each in (crop, crop.flip(2))}
    found = augment(image.expand(2000, -1, -1, -1), "shift", Preprocessing(32, (0,), (1,)))
    assert {each.numpy().tobytes() for each in found} == possible


def test_the_papers_schedules():
    one = make_recipe("finetune", Situation("paper", one_class=True))
    assert (one.lr, one.epochs, one.layer_decay, one.warmup * 90) == pytest.approx(
        (2e-3, 90, 0.85, 5)
    )
    dml = make_recipe("mnc", Situation(from_scratch=True, scale="imagenet"))
    assert (dml.epochs, dml.batch_size, dml.options.omega_from * 90) == pytest.approx((90, 256, 50))


def test_options_are_typed_and_belong_to_their_objective():
    assert make_recipe("mcf:gamma=3", omega=1).options.gamma == 3
    assert make_recipe("mcf:loss=center,omega=1").options.head == "cosine"
    for spec, message in [
        ("mnc:gamma=3", "Unknown option"),
        ("mcf:gamma=high", "wrong kind of value"),
        ("mcf:gamma=-1", "gamma must be 0 or more"),
    ]:
        with pytest.raises(UserError, match=message):
            make_recipe(spec)


def test_a_wrns_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout = create("wrn", {"depth": 10, "width": 1, "drop_rate": 0.3}).block1.layer[0].dropout
    dropped = dropout(ones := torch.ones(50, 16, 32, 32))
    assert (dropped == 0).float().mean((0, 2, 3)).tolist() == pytest.approx([0.3] * 16, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.005)
    assert torch.equal(dropout.eval()(ones), ones)
