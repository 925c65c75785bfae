"""Small inputs that the tests make for themselves."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from ood_models.data.sources.folders import list_folder
from ood_models.features.embeddings import Features
from ood_models.inference.runtime import choose_runtime

SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_int8 = pytest.mark.skipif(not choose_runtime("cpu").int8, reason="This CPU lacks VNNI.")
needs_real_data = pytest.mark.skipif(not SHARED.is_dir(), reason="no ../shared/data")

COLOURS = [(220, 40, 40), (40, 220, 40), (40, 40, 220), (220, 220, 40)]


def encode(pixels, format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def picture(kind, seed, side=32):
    """A noisy PNG in the colour of class number `kind`."""
    noise = np.random.default_rng([kind, seed]).normal(0, 12, (side, side, 3))
    return encode((COLOURS[kind] + noise).clip(0, 255).astype(np.uint8))


def class_folders(root, names=("red", "green", "blue"), train=24, test=10):
    for split, seeds in {"train": range(train), "test": range(1000, 1000 + test)}.items():
        for kind, name in enumerate(names):
            (root / split / name).mkdir(parents=True)
            for seed in seeds:
                (root / split / name / f"{seed:04}.png").write_bytes(picture(kind, seed))
    return root


def read_class_folders(root):
    return list_folder(root).to_image_set(labelled=True)


def flat_folder(folder, kind, count, first=2000):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(first, first + count):
        (folder / f"{seed:04}.png").write_bytes(picture(kind, seed))
    return folder


def write_parquet(path, images, names=None, **labels):
    """`names` maps a label column to its class names, as Hugging Face records them."""
    features = {column: {"names": listed} for column, listed in (names or {}).items()}
    table = pa.table(
        {"img": [{"bytes": data, "path": "x"} for data in images], **labels},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=7)
    return path


def tiny_backbone(folder, seed=0):
    """A small ViT with random weights, saved as timm saves models."""
    import timm
    import torch
    from safetensors.torch import save_file

    args = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2}
    torch.manual_seed(seed)
    model = timm.create_model("vit_tiny_patch16_224", num_classes=5, **args)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {
        "architecture": "vit_tiny_patch16_224",
        "model_args": args,
        "pretrained_cfg": {"input_size": [3, 32, 32], "mean": [0.4, 0.5, 0.6], "std": [0.3] * 3},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def features(embeddings, labels=None, network="net"):
    embeddings = np.asarray(embeddings, dtype=np.float32)
    labels = np.zeros(len(embeddings), int) if labels is None else np.asarray(labels)
    return Features(embeddings, labels, network)


def plate(seed, shape=(96, 96), spot=None):
    """Grey (height, width, 3) noise, with a red square at any `spot`: left, top, right, bottom."""
    pixels = np.random.default_rng(seed).normal(128, 8, (*shape, 3)).astype(np.uint8)
    if spot:
        pixels[spot[1] : spot[3], spot[0] : spot[2]] = COLOURS[0]
    return pixels


def category(root, train=24, spots=((8, 16, 24, 32), (60, 50, 76, 66), (40, 70, 56, 86))):
    """Plates in MVTec AD's layout, with two kinds of defect. Only `spot` has masks."""
    files = {f"train/good/{n}.png": plate(n) for n in range(train)}
    files |= {f"test/good/{n}.png": plate(100 + n) for n in range(6)}
    files["test/stripe/0.png"] = plate(300, spot=(0, 40, 96, 50))
    for n, spot in enumerate(spots):
        files[f"test/spot/{n}.png"] = pixels = plate(200 + n, spot=spot)
        files[f"ground_truth/spot/{n}_mask.png"] = (pixels == COLOURS[0]).all(2) * np.uint8(255)
    for name, pixels in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode(pixels))
    return root
