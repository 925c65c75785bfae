"""A saved detector: from a cold start, served over HTTP, and on 12-megapixel photographs."""

import os
import sys
import tempfile
from argparse import Namespace
from base64 import b64encode
from functools import cache, partial
from pathlib import Path

import httpx
import numpy as np
import torch
from PIL import Image

from benchmarks.extraction import sample, timm_loop
from benchmarks.harness import MOOD, command, race, show
from mood.infra.services.process import Service, free_port
from mood.infra.tracking.mlflow_runs import tracked, tracking_uri
from mood.infra.tracking.model_logging import log_model
from ood_models import OODDetector
from ood_models.data.datasets import read_path
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import choose_runtime
from ood_models.networks.resolve import resolve_network
from ood_models.serving.saved_detector import SavedDetector

PHOTOGRAPHS, REQUESTS = 32, 30


def photographs(folder: Path) -> Path:
    """Smooth colour with fine grain, which compresses to about 3 MB, as a phone's pictures do."""
    folder.mkdir()
    random = np.random.default_rng(0)
    grain = random.integers(12, size=(3000, 4000, 3), dtype=np.uint8)
    for number in range(PHOTOGRAPHS):
        coarse = Image.fromarray(random.integers(240, size=(30, 40, 3), dtype=np.uint8))
        Image.fromarray(
            np.asarray(coarse.resize((4000, 3000), Image.Resampling.BILINEAR)) + grain
        ).save(folder / f"{number}.jpg", quality=90)
    return folder


def score(detector: Path, images: Path) -> None:
    OODDetector.load(detector).score(images)


def requests(url: str, image: bytes) -> None:
    with httpx.Client(trust_env=False, verify=False, timeout=120) as client:
        for _ in range(REQUESTS):
            client.post(
                url, json={"inputs": {"image": [b64encode(image).decode()]}}
            ).raise_for_status()


@cache
def _encoder(backbone: str) -> Encoder:
    return Encoder(resolve_network(backbone), choose_runtime())


def forward_passes(backbone: str) -> None:
    encoder = _encoder(backbone)
    inputs = torch.zeros(1, 3, *[encoder.preprocessing.size] * 2, device=encoder.runtime.device)
    with torch.inference_mode(), encoder.using_all_cores():
        for _ in range(REQUESTS):
            encoder.forward(inputs).cpu()


def run(options: Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        saved, one, network = (
            Path(scratch, "detector"),
            Path(scratch, "one.png"),
            resolve_network(options.backbone),
        )
        images = sample(options, scratch)
        OODDetector(backbone=options.backbone).fit(images).save(saved)
        one.write_bytes(next(images.encoded()))

        arguments = f"{network.name!r}, pretrained=True, num_classes=0, **{network.model_args}"
        load = f"import timm; timm.create_model({arguments})"
        contenders = {
            "mood score": partial(
                command, MOOD, "score", saved, one, "--out", Path(scratch, "one.csv")
            ),
            "importing timm and loading the model": partial(
                command, sys.executable, "-c", load, HF_HUB_OFFLINE="1"
            ),
        }
        title = f"One image from a cold start, with a detector of {len(images):,}"
        show(title, race(contenders, options.rounds))

        folder = photographs(Path(scratch, "photographs"))
        contenders = {
            "mood": partial(score, saved, folder),
            "Pillow and timm, bfloat16 autocast": partial(
                timm_loop, read_path(folder), network, 8, True
            ),
        }
        show(f"{PHOTOGRAPHS} JPEGs of 12 megapixels", race(contenders, options.rounds), PHOTOGRAPHS)

        with tracked("served", "benchmarks") as tracking:
            uri, port = log_model(tracking, SavedDetector.load(saved), saved), free_port()
        serve = ["mlflow", "models", "serve", "--env-manager=local", f"--port={port}", "-m", uri]
        settings = {
            "MLFLOW_TRACKING_URI": tracking_uri(),
            "PATH": f"{MOOD.parent}:{os.environ['PATH']}",
        }
        with Service("Model", serve, settings, grace=0) as server:
            server.wait_for(f"http://127.0.0.1:{port}/ping")
            contenders = {
                "mood, over HTTP": partial(
                    requests, f"http://127.0.0.1:{port}/invocations", one.read_bytes()
                ),
                "the bare forward pass": partial(forward_passes, options.backbone),
            }
            show(f"{REQUESTS} requests of one image", race(contenders, options.rounds), REQUESTS)
