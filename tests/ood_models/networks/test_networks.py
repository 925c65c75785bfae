import io
import pickle

import numpy as np
import pytest
import scipy.fft
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision import transforms

from ood_models.data.packs import pack_encoded
from ood_models.errors import UserError
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import Runtime, choose_runtime
from ood_models.networks.preprocessing import Preprocessing
from ood_models.networks.resolve import resolve_network
from ood_models.plans.base import Environment
from ood_models.plans.choices import starting_network
from ood_models.settings import DEFAULT_BACKBONE, SweepSettings
from samples import picture

EXACT = Runtime("cpu", "float32")


def smooth(height, width):
    coarse = np.random.default_rng(0).integers(40, 215, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


@pytest.mark.parametrize("crop", [False, True])
def test_batched_resizing_is_pillows(crop):
    images = [smooth(*shape) for shape in [(32, 32), (32, 32), (512, 768), (32, 32), (64, 32)]]
    bicubic = transforms.InterpolationMode.BICUBIC
    resize = transforms.Resize(256 if crop else (224, 224), bicubic)
    expected = [np.asarray(transforms.CenterCrop(224)(resize(image))) for image in images]
    steps = Preprocessing(224, (0,), (1,), crop=crop)
    batch = steps.centre(steps.squares(map(np.array, images), steps.scaled_side))
    assert np.abs(batch.permute(0, 2, 3, 1).numpy().astype(int) - expected).max() <= 2


@pytest.mark.parametrize("shape", [(32, 32), (33, 64), (64, 40)])
def test_a_small_image_is_enlarged_by_its_cosine_series(shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    spectrum = scipy.fft.dctn(image.astype(float), axes=(0, 1), norm="forward")
    expected = scipy.fft.idctn(spectrum, s=(224, 224), axes=(0, 1), norm="forward")
    (found,) = Preprocessing(224, (0,), (1,), "dct").squares([image], 224)
    np.testing.assert_array_equal(found.permute(1, 2, 0), expected.round().clip(0, 255))


@pytest.mark.parametrize(("shape", "side"), [((28, 28), 224), ((32, 65), 224), ((64, 64), 56)])
def test_dct_is_bicubic_for_all_other_images(shape, side):
    images = [np.array(smooth(*shape))]
    dct, bicubic = (Preprocessing(side, (0,), (1,), each) for each in ("dct", "bicubic"))
    assert torch.equal(dct.squares(images, side), bicubic.squares(images, side))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "dct"),
        ({"interpolation": "bicubic"}, "bicubic"),
        ({"preset": "fast"}, "bicubic"),
        ({"preset": "fast", "interpolation": "dct"}, "dct"),
        ({"crop": True}, "bicubic"),
    ],
)
def test_only_the_default_backbone_enlarges_by_dct_unless_asked(given, expected, store):
    images = pack_encoded([picture(0, 0)], store)
    network = starting_network(SweepSettings.of(**given), None, images, 0, Environment(None, ""))
    assert network.preprocessing.interpolation == expected


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-3), ("float16", 5e-4)]
)
def test_the_default_backbone_gives_timms_own_features(precision, tolerance):
    images = [picture(kind, 0) for kind in range(3)]
    model = timm.create_model(DEFAULT_BACKBONE, pretrained=True, img_size=112).eval()
    config = timm.data.resolve_data_config({"input_size": (3, 112, 112)}, model=model)
    prepare = timm.data.create_transform(**config)
    with torch.no_grad():
        expected = model(torch.stack([prepare(Image.open(io.BytesIO(i))) for i in images]))
    encoder = Encoder(resolve_network(DEFAULT_BACKBONE, image_size=112), Runtime("cpu", precision))
    found = torch.tensor(np.array(list(encoder.embed(images))))
    assert (1 - torch.cosine_similarity(found, expected)).max() < tolerance


def test_batch_size_changes_nothing(backbone):
    images = [picture(seed % 3, seed, side=20 + seed % 30) for seed in range(70)]
    network = resolve_network(str(backbone))
    one, many = (list(Encoder(network, EXACT, size).embed(images)) for size in (1, 64))
    np.testing.assert_allclose(one, many, atol=1e-5)


def test_a_training_scripts_checkpoint_loads_without_its_classifier(tmp_path):
    model = timm.create_model("resnet10t", num_classes=7).eval()
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "last.pth")
    built = resolve_network("resnet10t", str(tmp_path / "last.pth"), 64).build()
    inputs = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(model.fc(built(inputs)), model(inputs))


def test_missing_weights_are_an_error_and_never_random(backbone, tmp_path):
    with pytest.raises(UserError, match="no checkpoint file"):
        resolve_network(str(backbone), str(tmp_path / "absent.pth"))
    state = load_file(backbone / "model.safetensors")
    del state["blocks.1.mlp.fc1.weight"]
    for name, weights, message in ("part", state, "blocks.1.mlp.fc1"), ("none", {}, "no backbone"):
        save_file(weights, path := tmp_path / f"{name}.safetensors")
        with pytest.raises(UserError, match=message):
            resolve_network(str(backbone), str(path))


def test_a_checkpoint_never_runs_code(backbone, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "bad.pth").write_bytes(pickle.dumps(Touch(), protocol=2))
    with pytest.raises(UserError, match="not a readable file of weights"):
        resolve_network(str(backbone), str(tmp_path / "bad.pth"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("beitv2_base_patch16_224.in1k_ft_in22k", 112, "--image-size 224"),
        (DEFAULT_BACKBONE, 100, "98 or 112"),
        (DEFAULT_BACKBONE, 28, "56 or more"),
        ("vit_small_patch14_dinov2.lvd142", None, f"Did you mean '{DEFAULT_BACKBONE}'"),
        ("nothing/here", None, "Unknown backbone or path"),
    ],
)
def test_a_wrong_name_or_a_wrecking_size_is_refused(name, size, message):
    with pytest.raises(UserError, match=message):
        resolve_network(name, image_size=size)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_an_absent_device_is_refused():
    with pytest.raises(UserError, match="no cuda device"):
        choose_runtime("cuda")
