from copy import deepcopy

import pytest
import timm
import torch

from ood_models.inference.folded_blocks import optimise_for_inference
from ood_models.inference.runtime import Runtime
from samples import needs_int8

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 4, "num_heads": 3}
MODELS = [
    ("vit_small_patch14_dinov2", VIT, True),
    ("vit_small_patch14_reg4_dinov2", VIT, True),
    ("vit_tiny_patch16_224", VIT | {"global_pool": "avg", "qkv_bias": False}, True),
    ("vit_tiny_patch16_224", VIT | {"global_pool": "map"}, True),
    ("beit_base_patch16_224", VIT, True),
    ("beit_base_patch16_224", VIT | {"global_pool": "token"}, True),
    ("beit_base_patch16_224", VIT | {"use_shared_rel_pos_bias": True}, False),
    ("vit_tiny_patch16_224", VIT | {"qk_norm": True}, False),
    ("vit_tiny_patch16_224", VIT | {"act_layer": "quick_gelu"}, False),
    ("vit_tiny_patch16_224", VIT | {"norm_layer": "rmsnorm"}, False),
    ("resnet10t", {}, False),
]


@pytest.mark.parametrize(
    ("runtime", "tolerance"),
    [
        (Runtime("cpu", "float32"), 1e-5),
        (Runtime("cpu", "bfloat16"), 0.03),
        pytest.param(Runtime("cpu", "bfloat16", int8=True), 0.04, marks=needs_int8),
        pytest.param(Runtime("cpu", "float32", int8=True), 0.04, marks=needs_int8),
    ],
)
@pytest.mark.parametrize(("name", "args", "rearranged"), MODELS)
def test_outputs_and_gradients_are_timms(name, args, rearranged, runtime, tolerance):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0, **args).eval().requires_grad_(False)
    for each in model.parameters():  # Biases and scales start at values that would hide a slip.
        each += 0.1 * torch.randn_like(each)
    inputs = torch.randn(3, 3, 32, 32, requires_grad=True)
    expected = model(inputs)
    quick = optimise_for_inference(deepcopy(model), runtime)
    assert (quick.state_dict().keys() != model.state_dict().keys()) == rearranged
    with torch.inference_mode():
        assert (quick(inputs.to(runtime.dtype)) - expected).norm() < tolerance * expected.norm()
    found = optimise_for_inference(deepcopy(model), runtime, gradients=True)(
        inputs.to(runtime.dtype)
    )
    ours, theirs = (torch.autograd.grad(each[:, :9].sum(), inputs)[0] for each in (found, expected))
    assert (ours - theirs).norm() < 10 * tolerance * theirs.norm()
