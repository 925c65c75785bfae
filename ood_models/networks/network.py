"""A backbone with its weights and preprocessing, resolved from what the user typed."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, split_model_name_tag

from ood_models.errors import UserError, unknown
from ood_models.networks.preprocessing import Preprocessing
from ood_models.networks.weights import WEIGHTS, fingerprint, hub_file, read_weights
from ood_models.progress import Progress, silent

# DINOv2 was released at 518 px, but trained mostly at 224, which costs a seventh.
DINOV2_SIZE = 224
SMALLEST_GRID = 4


@dataclass(frozen=True)
class Network:
    """A small description from which any process can build the same model."""

    name: str
    architecture: str
    weights: str
    fingerprint: str
    preprocessing: Preprocessing
    model_args: dict[str, Any] = field(default_factory=dict)
    saw_imagenet_labels: bool = False

    @property
    def identity(self) -> tuple[Any, ...]:
        """All that decides the features, and nothing about where the weights are kept."""
        return self.architecture, self.model_args, self.fingerprint, self.preprocessing

    def build(self) -> torch.nn.Module:
        """The model without a classifier, in evaluation mode: (N, 3, size, size) to (N, d)."""
        state = read_weights(Path(self.weights))
        heads = _config(self.architecture).get("classifier") or ()
        heads = [heads] if isinstance(heads, str) else heads
        state = {k: v for k, v in state.items() if k.rpartition(".")[0] not in heads}
        try:
            if not state:
                raise RuntimeError("it holds no backbone weights")
            # timm loads strictly only if the weights are said to have the model's class count.
            overlay = {"state_dict": state, "num_classes": 0, "label_offset": 0}
            model = timm.create_model(
                self.architecture,
                pretrained=True,
                pretrained_cfg_overlay=overlay,
                num_classes=0,
                **self.model_args,
            )
        except (RuntimeError, AssertionError, AttributeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(
                f"{self.weights} does not fit {self.architecture} at "
                f"{self.preprocessing.size} px: {reason}"
            ) from error
        return model.eval()


def resolve_network(
    backbone: str,
    checkpoint: str | None = None,
    image_size: int | None = None,
    crop: bool = False,
    progress: Progress = silent,
) -> Network:
    """`backbone` is a timm name, or a folder with timm's config.json and model.safetensors.

    `checkpoint` replaces its weights. Everything is checked before anything is downloaded.
    """
    path = Path(backbone).expanduser().absolute()
    name = backbone.removeprefix("hf-hub:").removeprefix("timm/")
    weights = Path(checkpoint).expanduser().absolute() if checkpoint else None
    args: dict[str, Any]
    if timm.is_model(name):
        architecture, config, args = name, _config(name), {}
    elif path.exists():
        architecture, config, args = _read_config(path)
        weights = weights or (path if path.is_file() else path / WEIGHTS)
    else:
        raise unknown("backbone or path", name, timm.list_pretrained())

    native = config["input_size"][-1]
    size = image_size or (min(native, DINOV2_SIZE) if "dinov2" in architecture else native)
    _check_size(architecture, size, native, args)
    if config.get("fixed_input_size"):
        args |= {"img_size": size}
    # A tag such as "in1k_ft_in22k" with a classifier means that the labels were used.
    labelled = re.search(r"in\d+k", config.get("tag") or "") and config.get("num_classes")
    if weights is None:
        if not config.get("hf_hub_id") or config.get("hf_hub_filename"):
            raise UserError(
                f"timm hosts no {WEIGHTS} for {name}. Pass its weights as --checkpoint."
            )
        weights = hub_file(config["hf_hub_id"], WEIGHTS, progress)

    network = Network(
        name=backbone,
        architecture=architecture,
        weights=str(weights),
        fingerprint=fingerprint(weights),
        preprocessing=Preprocessing(
            size, tuple(config["mean"]), tuple(config["std"]), config["interpolation"], crop
        ),
        model_args=args,
        saw_imagenet_labels=bool(labelled) and not checkpoint,
    )
    if checkpoint or not timm.is_model(name):
        network.build()  # The user's own file may not fit; say so before any work starts.
    return network


def _config(name: str) -> dict[str, Any]:
    try:
        config = get_pretrained_cfg(name)
    except RuntimeError:
        siblings = timm.list_pretrained(split_model_name_tag(name)[0] + ".*")
        raise unknown("backbone", name, siblings) from None
    return (config or timm.models.PretrainedCfg()).to_dict()


def _read_config(path: Path) -> tuple[str, dict[str, Any], dict[str, Any]]:
    file = (path.parent if path.is_file() else path) / "config.json"
    try:
        saved = json.loads(file.read_bytes())
        architecture = saved["architecture"]
    except (OSError, ValueError, KeyError):
        raise UserError(
            f"{path} does not say which architecture it is: {file} is missing or not timm's. "
            "Pass --backbone TIMM_NAME --checkpoint FILE."
        ) from None
    if not timm.is_model(architecture):
        raise unknown(f"architecture in {file}:", architecture, timm.list_models())
    config = _config(architecture) | {"tag": ""} | saved.get("pretrained_cfg", {})
    return architecture, config, saved.get("model_args", {})


def _check_size(architecture: str, size: int, native: int, args: dict[str, Any]) -> None:
    if size == native:
        return
    if architecture.startswith("beit") and size < native:
        raise UserError(
            f"{architecture} loses its accuracy below {native} px (one-class CIFAR-10 AUROC falls "
            f"from 98 to 69 at 112 px). Pass --image-size {native}, or use a DINOv2 backbone."
        )
    named = re.search(r"patch(\d+)", architecture)
    patch = args.get("patch_size") or (int(named[1]) if named else None)
    smallest = min(native, SMALLEST_GRID * patch if patch else 32)
    if size < smallest:
        raise UserError(f"{architecture} needs --image-size {smallest} or more.")
    if patch and size % patch:
        raise UserError(
            f"{architecture} would drop the edge of a {size} px image, since its patches are "
            f"{patch} px. Pass --image-size {size - size % patch} or {size - size % patch + patch}."
        )
