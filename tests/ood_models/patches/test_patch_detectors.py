"""Patch features and detectors against timm and against plain linear algebra."""

from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from torch.nn import functional

from ood_models.errors import UserError
from ood_models.inference.patch_features import PatchFeatures
from ood_models.inference.runtime import Runtime, has_openvino
from ood_models.patches.bank import RIDGE, PatchBank, coreset
from ood_models.patches.base import EVERY_FOLD
from ood_models.patches.inspector import PATCH_DETECTORS, make_patch_detector
from ood_models.patches.spool import Spool

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 6, "num_heads": 3}


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("name", "args", "taps", "cells"),
    [
        ("vit_small_patch14_reg4_dinov2", VIT, [2, 4, 5], 4),
        ("beit_base_patch16_224", VIT, [2, 4, 5], 4),
        ("vit_tiny_patch16_224", VIT | {"qk_norm": True}, [2, 4, 5], 4),
        ("resnet10t", {}, [1, 2, 3], 2),
    ],
)
def test_patch_features_are_timms_intermediate_ones(name, args, taps, cells):
    model, inputs = timm.create_model(name, num_classes=0, **args).eval(), noise(2, 3, 32, 32)
    for each in model.requires_grad_(False).parameters():
        each += 0.1 * noise(*each.shape)
    maps = model.forward_intermediates(inputs, indices=taps, intermediates_only=True)
    maps = [functional.adaptive_avg_pool2d(each, cells).movedim(1, -1) for each in maps]
    expected = torch.cat([functional.layer_norm(each, each.shape[-1:]) for each in maps], -1)
    found = PatchFeatures(deepcopy(model), Runtime("cpu", "float32"), (1 / 2, 5 / 6, 1), 32)(inputs)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.skipif(not has_openvino(), reason="no OpenVINO")
@pytest.mark.parametrize("int8", [False, True])
def test_compiled_blocks_give_the_same_depths(int8):
    from ood_models.inference.openvino_blocks import CompiledBlocks

    torch.manual_seed(0)
    model, tokens = timm.create_model("vit_tiny_patch16_224", **VIT).eval(), noise(2, 17, 48)
    tapped = PatchFeatures(model, Runtime("cpu", "float32"), (1 / 2, 5 / 6, 1), 32).model.blocks[0]
    found = CompiledBlocks(tapped.blocks, "float32", int8, tapped.taps)(tokens)
    assert (found - tapped(tokens)).norm() < (0.04 if int8 else 1e-5) * found.norm()


def test_the_banks_residual_is_that_of_the_best_blend():
    bank, patch, detector = noise(40, 6), noise(1, 6, seed=1), PatchBank(k=4)
    detector.state = {"bank": bank, "halves": bank.square().sum(1) / 2}
    distances = (bank - patch).square().sum(1).numpy()
    near, ridge = bank.numpy()[np.argsort(distances)[:4]], RIDGE * np.sort(distances)[:4].mean()
    # Least squares, with the weights' sum held at 1 by a heavy row.
    rows = np.vstack([near.T, ridge**0.5 * np.eye(4), np.full(4, 1e5)])
    weights = np.linalg.lstsq(rows, np.r_[patch[0], np.zeros(4), 1e5])[0]
    expected = patch.numpy() - weights @ near
    np.testing.assert_allclose(detector._residuals(patch), expected, atol=1e-4)


def test_a_coreset_keeps_rare_patches_and_knows_where_each_is_from():
    grids = 0.01 * noise(10, 20, 20, 4)
    grids[range(10), 3, 4] = 5 * noise(10, 4, seed=1)
    rows, owners = coreset(Spool(grids), 64, seed=0)
    assert len(rows.unique(dim=0)) == 64
    assert sorted(owners[rows.norm(dim=1) > 1].tolist()) == list(range(10))


@pytest.mark.parametrize("name", PATCH_DETECTORS)
def test_training_grids_score_as_fresh_ones_do_and_an_odd_patch_stands_out(name):
    grids, detector = noise(120, 6, 8, 24) * torch.linspace(2, 0.1, 24), make_patch_detector(name)
    detector.fit_projection(grids[:10])
    train, fresh = detector.project(grids).split([20, 100])
    fitted, own = detector.cross_fit(Spool(train), [n % 10 for n in range(20)], (6, 8), 0)
    unseen = np.array([fitted[EVERY_FOLD].score(each) for each in fresh])
    assert np.mean(own) == pytest.approx(unseen.mean(), abs=0.25 * float(unseen.std()))
    assert np.std(own) == pytest.approx(unseen.std(), rel=0.15)
    fresh[0, 2, 5, -1] += 20
    odd = fitted[EVERY_FOLD].score(fresh[0])
    assert np.argwhere(odd == odd.max()).tolist() == [[2, 5]]
    assert odd.max() > unseen.max()


@pytest.mark.parametrize("spec", ["banks", "bank:k=0", "gaussians:size=-1", "bank:size=0.5"])
def test_a_wrong_spec_is_refused(spec):
    with pytest.raises(UserError):
        make_patch_detector(spec)
