"""From the backbone or architecture that the user named to a Network."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, split_model_name_tag

from ood_models.errors import UntrustedCode, UserError, unknown_name
from ood_models.networks.architectures import (
    BUILTIN,
    builtin_architecture,
    check_safe_to_build,
    create,
)
from ood_models.networks.layouts import transformers_architecture
from ood_models.networks.network import ABOUT, Network
from ood_models.networks.preprocessing import Preprocessing
from ood_models.networks.small import ENCODER
from ood_models.networks.weights import (
    DINOV2_S,
    WEIGHTS,
    cached_hub_file,
    file_checksum,
    fingerprint,
    hub_file,
)
from ood_models.progress import Progress, silent
from ood_models.storage.artifact import Artifact, make_key

# DINOv2 was released at 518 px, but trained mostly at 224, which costs a seventh.
DINOV2_SIZE = 224
MIN_PATCHES_PER_SIDE = 4
CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
IMAGENET_CLASS_COUNTS = (1000, 11221, 11821, 21841, 21843)
CIFAR_INPUT = Preprocessing(32, (0.5, 0.5, 0.5), (0.25, 0.25, 0.25), crop=True)


def resolve_network(
    backbone: str,
    checkpoint: str | None = None,
    image_size: int | None = None,
    crop: bool = False,
    progress: Progress = silent,
) -> Network:
    """The Network for `backbone`: a timm name, a model saved by timm or transformers, or ours.

    `checkpoint` replaces its weights. The name and image size are checked before timm's weights are
    downloaded.
    """
    path = Path(backbone).expanduser().absolute()
    name = backbone.removeprefix("hf-hub:").removeprefix("timm/")
    weights = Path(checkpoint).expanduser().absolute() if checkpoint else None
    args: dict[str, Any]
    if timm.is_model(name):
        architecture, config, args = name, _timm_cfg(name), {}
    elif "://" in backbone or (path / ABOUT).is_file():
        return _load_trained(backbone, checkpoint, image_size)
    else:
        path = path if path.exists() else _hub_folder(backbone, progress)
        architecture, config, args = _read_config(path)
        files = (path, path / WEIGHTS, path / "pytorch_model.bin")
        weights = weights or next(filter(Path.is_file, files), path / WEIGHTS)

    preprocessing, args = _input_setup(architecture, config, args, image_size, crop)
    _check_size(architecture, preprocessing.size, config["input_size"][-1], args)
    own_file, classes = weights is not None, config.get("num_classes")
    if weights is None:
        if not config.get("hf_hub_id") or config.get("hf_hub_filename"):
            raise UserError(
                f"timm hosts no {WEIGHTS} for {name}. Pass its weights as --checkpoint."
            )
        weights = hub_file(config["hf_hub_id"], WEIGHTS, progress)

    network = Network(backbone, architecture, str(weights), "", preprocessing, args)
    if own_file:
        file_checksum(weights)
        found = network.read_file(averaged=True)
        network = replace(network, averaged=found.averaged)
        if checkpoint:
            classes = len(found.state.get(f"{config.get('classifier')}.weight", ()))
    network = replace(
        network,
        fingerprint=fingerprint(weights, bool(network.averaged)),
        saw_imagenet_labels=classes in IMAGENET_CLASS_COUNTS,
    )
    if (network.fingerprint, preprocessing.size) == (DINOV2_S, DINOV2_SIZE) and not crop:
        # Only for these weights, at this size, is it a clear gain.
        network = replace(network, preprocessing=replace(preprocessing, interpolation="dct"))
    if own_file:
        network.build()  # It may not fit; say so before any work starts.
    return network


def _hub_folder(backbone: str, progress: Progress) -> Path:
    """The local folder of a Hugging Face model, downloaded if need be.

    Without the prefix `hf-hub:` the model must already be cached, so that a typo is sent nowhere.
    """
    repo = backbone.removeprefix("hf-hub:")
    is_repo = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo) and not repo.startswith("timm/")
    if not is_repo:
        raise unknown_name("backbone or path", repo.removeprefix("timm/"), timm.list_pretrained())
    if repo == backbone and not cached_hub_file(repo, CONFIG):
        raise UserError(
            f"Unknown backbone or path {backbone!r}. If it is on Hugging Face, pass hf-hub:{repo}."
        )
    if "model_type" in json.loads(hub_file(repo, CONFIG, progress).read_bytes()):
        hub_file(repo, PROCESSOR, progress)
    return hub_file(repo, WEIGHTS, progress).parent


def untrained_network(arch: str, image_size: int | None = None, crop: bool = False) -> Network:
    """A Network without weights, for one of our architectures or timm's."""
    if own := builtin_architecture(arch):
        architecture, args = own
        preprocessing = replace(CIFAR_INPUT, size=image_size or CIFAR_INPUT.size)
        if architecture == ENCODER:  # Its decoder gives pixels from −1 to 1.
            preprocessing = replace(preprocessing, std=(0.5, 0.5, 0.5))
        if "img_size" in args:
            _check_size(architecture, preprocessing.size, CIFAR_INPUT.size, args)
            args["img_size"] = preprocessing.size
    elif timm.is_model(arch):
        architecture = arch
        preprocessing, args = _input_setup(arch, _timm_cfg(arch), {}, image_size, crop)
    else:
        raise unknown_name("architecture", arch, [*BUILTIN, *timm.list_models()])
    return Network(arch, architecture, "", "", preprocessing, args)


def random_network(described: Network, seed: int, store: str) -> Network:
    """`described` with random weights from `seed`, saved in `store` or reused from there."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = create(described.architecture, described.model_args | {"num_classes": 0})
    artifact = Artifact(store, f"networks/{make_key(described, seed)}")
    return Network.load(artifact) if artifact.exists() else described.save(artifact, model)


def _load_trained(location: str, checkpoint: str | None, image_size: int | None) -> Network:
    """Load a network that we saved. Refuses another checkpoint or image size, and foreign code."""
    try:
        network = Network.load(Artifact.at(location))
    except OSError as error:
        raise UserError(f"Cannot load the network: {error}.") from error
    except UntrustedCode as error:
        raise UserError(
            f"{location} is built by its author's code, which --backbone never runs. Name that "
            "code yourself, with --arch and --checkpoint."
        ) from error
    if checkpoint or image_size not in (None, network.preprocessing.size):
        raise UserError(
            f"{location} has its own weights and takes {network.preprocessing.size} px images. "
            "Leave out --checkpoint, --image-size and any preset that sets a size."
        )
    return replace(network, name=location)


def _input_setup(
    architecture: str, config: dict[str, Any], args: dict[str, Any], size: int | None, crop: bool
) -> tuple[Preprocessing, dict[str, Any]]:
    """The preprocessing for timm's `config`, and `args` with `img_size` if the model needs it."""
    native = config["input_size"][-1]
    size = size or (min(native, DINOV2_SIZE) if "dinov2" in architecture else native)
    mean, std = tuple(config["mean"]), tuple(config["std"])
    preprocessing = Preprocessing(size, mean, std, config["interpolation"], crop)
    return preprocessing, (args | {"img_size": size} if config.get("fixed_input_size") else args)


def _timm_cfg(name: str) -> dict[str, Any]:
    """timm's pretrained configuration for `name`: input size, mean, deviation, hub id and more."""
    try:
        config = get_pretrained_cfg(name)
    except RuntimeError:
        siblings = timm.list_pretrained(split_model_name_tag(name)[0] + ".*")
        raise unknown_name("backbone", name, siblings) from None
    return (config or timm.models.PretrainedCfg()).to_dict()


def _read_config(path: Path) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """From a saved model's `config.json`: its architecture, timm configuration and arguments."""
    file = (path.parent if path.is_file() else path) / CONFIG
    try:
        saved = json.loads(file.read_bytes())
        if "model_type" in saved:
            saved = _as_timm_config(saved, file.with_name(PROCESSOR))
        architecture = saved["architecture"]
    except UserError:
        raise
    except (OSError, ValueError, KeyError):
        raise UserError(
            f"{path} does not say which architecture it is: {file} is missing, or from neither "
            "timm nor transformers. Pass --backbone TIMM_NAME --checkpoint FILE."
        ) from None
    if not timm.is_model(architecture):
        raise unknown_name(f"architecture in {file}:", architecture, timm.list_models())
    check_safe_to_build(architecture, args := saved.get("model_args", {}), trust_code=False)
    head = {"num_classes": saved.get("num_classes")} if "num_classes" in saved else {}
    config = _timm_cfg(architecture) | {"num_classes": 0} | saved.get("pretrained_cfg", {}) | head
    return architecture, config, args


def _as_timm_config(saved: dict[str, Any], processor: Path) -> dict[str, Any]:
    """Convert a transformers `config.json`, and its image processor's if any, to timm's form."""
    architecture, args = transformers_architecture(saved)
    given = json.loads(processor.read_bytes()) if processor.is_file() else {}
    config = {key: given[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in given}
    return {
        "architecture": architecture,
        "model_args": args,
        "num_classes": len(saved.get("id2label", ())),
        "pretrained_cfg": config | {"input_size": (3, saved["image_size"], saved["image_size"])},
    }


def _check_size(architecture: str, size: int, native: int, args: dict[str, Any]) -> None:
    """Refuse an image size that is too small for the model, or not a multiple of its patch size."""
    if size == native:
        return
    if architecture.startswith("beit") and size < native:
        raise UserError(
            f"{architecture} loses its accuracy below {native} px (one-class CIFAR-10 AUROC falls "
            f"from 98 to 69 at 112 px). Pass --image-size {native}, or use a DINOv2 backbone."
        )
    named = re.search(r"patch(\d+)", architecture)
    patch = args.get("patch_size") or (int(named[1]) if named else None)
    smallest = min(native, MIN_PATCHES_PER_SIDE * patch if patch else 32)
    if size < smallest:
        raise UserError(f"{architecture} needs --image-size {smallest} or more.")
    if patch and size % patch:
        raise UserError(
            f"{architecture} would drop the edge of a {size} px image, since its patches are "
            f"{patch} px. Pass --image-size {size - size % patch} or {size - size % patch + patch}."
        )
