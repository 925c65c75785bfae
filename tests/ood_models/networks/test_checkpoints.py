"""Weights that other people's code saved."""

import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from pytorch_ood.model import WideResNet

from ood_models import features_of
from ood_models.errors import UserError
from ood_models.networks.checkpoints import read_weights
from ood_models.networks.network import Network
from ood_models.networks.preprocessing import Preprocessing
from ood_models.networks.resolve import resolve_network
from ood_models.settings import DEFAULT_BACKBONE

PIXELS = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
STATED = {
    "image_size": 32,
    "mean": [0.4],
    "std": [0.3],
    "class_order": list("abc"),
    "precision": "float32",
}
FACTORY = """
from torch import nn
def make(): return nn.Sequential(nn.Flatten(), nn.Linear(3072, 8), nn.ReLU(), nn.Linear(8, 3){})
"""


def logits(model):
    return model.eval()((torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255 - 0.4) / 0.3).detach()


@pytest.mark.parametrize(
    ("arch", "make", "wrap"),
    [
        ("resnet18", torchvision.models.resnet18, lambda state: state),
        (
            "torchvision.models:resnet18",
            torchvision.models.resnet18,
            lambda state: {
                "state_dict": {f"net.{k}": v for k, v in state.items()} | {"loss.w": torch.ones(1)},
                "hyper_parameters": Namespace(lr=np.float64(0.1), root=Path("data")),
            },
        ),
        (
            "wrn-10-2",
            lambda num_classes: WideResNet(num_classes, depth=10, widen_factor=2),
            lambda state: {f"module.{k}": v for k, v in state.items()},
        ),
    ],
)
def test_a_classifier_gives_its_own_logits(tmp_path, arch, make, wrap):
    model = make(num_classes=3)
    torch.save(wrap(model.state_dict()), file := tmp_path / "model.ckpt")
    found = features_of(PIXELS, arch, checkpoint=str(file), **STATED)
    np.testing.assert_allclose(found.logits, logits(model), atol=1e-4)
    assert found.head.weight.shape == (3, found.embeddings.shape[1])


def test_a_factory_in_a_file_and_what_is_refused(tmp_path):
    (code := tmp_path / "net.py").write_text(FACTORY.format(""))
    exec(code.read_text(), scope := {})
    torch.save((model := scope["make"]()).state_dict(), file := tmp_path / "model.pth")
    given = STATED | {"arch": f"{code}:make", "checkpoint": str(file)}
    np.testing.assert_allclose(features_of(PIXELS, **given).logits, logits(model), atol=1e-4)
    for change, message in [
        ({"mean": ()}, "Say how your classifier was trained: --mean"),
        ({"mean": [120]}, "from 0 to 1"),
        ({"class_order": list("ab")}, "has 3 outputs"),
        ({"arch": "resnet18"}, "does not fit"),
    ]:
        with pytest.raises(UserError, match=message):
            features_of(PIXELS, **given | change)
    code.write_text(FACTORY.format(", nn.Softmax(1)"))
    with pytest.raises(UserError, match="no softmax"):
        features_of(PIXELS, **given)


@pytest.mark.parametrize(
    ("key", "prefix", "zipped"),
    [("net", "backbone.", True), ("model_state", "_orig_mod.", False), ("weights", "model.", True)],
)
def test_weights_are_found_wherever_training_code_put_them(tmp_path, key, prefix, zipped):
    state = torch.nn.Linear(2, 2).state_dict()
    content = {
        key: {prefix + k: v for k, v in state.items()},
        "args": Namespace(),
        "best": np.ones(1),
    }
    torch.save(content, file := tmp_path / "model.pth", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_weights(file, state).state, dict(state))


def test_averaged_weights_win_and_it_says_so(tmp_path):
    raw, mean = (timm.create_model("resnet10t", num_classes=3) for _ in range(2))
    content = {"state_dict": raw.state_dict(), "state_dict_ema": mean.state_dict()}
    torch.save(content, file := tmp_path / "model.pth")
    with pytest.warns(match=r"averaged weights \(state_dict_ema\)"):
        found = features_of(PIXELS, "resnet10t", checkpoint=file, **STATED)
    np.testing.assert_allclose(found.logits, logits(mean), atol=1e-4)


def test_a_classifier_may_take_one_channel_and_any_shape(tmp_path):
    model = timm.create_model("resnet10t", num_classes=3, in_chans=1).eval()
    torch.save(model.state_dict(), file := tmp_path / "model.pth")
    grey = np.random.default_rng(0).integers(256, size=(2, 32, 64), dtype="u1")
    found = features_of(
        list(grey), "resnet10t", checkpoint=file, **STATED | {"image_size": "32x64"}
    )
    expected = model((torch.tensor(grey)[:, None] / 255 - 0.4) / 0.3).detach()
    np.testing.assert_allclose(found.logits, expected, atol=2e-3)


def test_dinov2_in_the_transformers_layout_is_the_default_backbone():
    folder = resolve_network("hf-hub:facebook/dinov2-small").weights.rpartition("/")[0]
    theirs, ours = resolve_network(folder), resolve_network(DEFAULT_BACKBONE)
    assert (theirs.fingerprint, theirs.preprocessing) == (ours.fingerprint, ours.preprocessing)
    torch.testing.assert_close(theirs.build().state_dict(), ours.build().state_dict())


def test_code_named_in_a_checkpoint_never_runs(tmp_path):
    class Touches:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    torch.save({"model": {"w": torch.ones(1)}, "args": Touches()}, file := tmp_path / "model.pth")
    assert list(read_weights(file, ["w"]).state) == ["w"]
    assert not (tmp_path / "ran").exists()


def test_beits_pre_training_only_layout_loads(tmp_path):
    name, args = "beit_base_patch16_224", {"img_size": 32}
    original = timm.models.Beit(
        32,
        num_classes=0,
        depth=12,
        use_abs_pos_emb=False,
        init_values=0.1,
        use_shared_rel_pos_bias=True,
    )
    torch.nn.init.normal_(original.rel_pos_bias.relative_position_bias_table)
    state = {k.replace("fc_norm", "norm"): v for k, v in original.state_dict().items()}
    state |= {"mask_token": torch.zeros(1, 1, 768), "lm_head.weight": torch.zeros(8, 768)}
    torch.save({"model": state, "args": Namespace()}, file := tmp_path / "beit_pt22k.pth")
    model = Network(name, name, str(file), "", Preprocessing(32, (0,), (1,)), args).build()
    torch.testing.assert_close(logits(model), logits(original), atol=1e-4, rtol=0)
