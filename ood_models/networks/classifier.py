"""A classifier that the user trained, split into a backbone and a head."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ood_models.errors import UserError, list_names
from ood_models.features.embeddings import Head
from ood_models.networks.architectures import create, load_weights
from ood_models.networks.checkpoints import read_weights
from ood_models.networks.network import ABOUT, Network
from ood_models.networks.preprocessing import Preprocessing
from ood_models.networks.resolve import untrained_network
from ood_models.networks.weights import file_checksum
from ood_models.settings.specs import absolute
from ood_models.storage.artifact import Artifact, make_key


def import_classifier(
    arch: str, checkpoint: str, preprocessing: Preprocessing, classes: Sequence[str], store: str
) -> Network:
    """Load the user's classifier, split off its last linear layer, and save both in `store`.

    `arch` is a name, `module:factory` or `file.py:factory`; `classes` are in logit order.
    """
    if ":" in arch:
        network = Network(arch, absolute(arch), "", "", preprocessing)
    else:
        network = untrained_network(arch, preprocessing.size)
    path, args = Path(checkpoint).expanduser(), network.model_args | {"num_classes": len(classes)}
    if "img_size" in args and preprocessing.width:
        args["img_size"] = list(preprocessing.shape)
    checksum, model = file_checksum(path), create(network.architecture, args).eval()
    weights = read_weights(path, model.state_dict())
    try:
        load_weights(model, weights.state)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(
            f"{path} does not fit {arch} with {len(classes)} classes: {reason}"
        ) from error
    if not _accepts(model, preprocessing) and _accepts(model, grey := preprocessing.for_grey()):
        if len(set(preprocessing.mean)) > 1 or len(set(preprocessing.std)) > 1:
            raise UserError(f"{arch} takes one channel, so --mean and --std take one value.")
        preprocessing = grey
    name, layer = _last_layer(model, arch, preprocessing)
    if layer.out_features != len(classes):
        raise UserError(
            f"{arch} has {layer.out_features} outputs, and the classes are: {list_names(classes)}. "
            "List one for each output with --class-order."
        )
    bias = torch.zeros(len(classes)) if layer.bias is None else layer.bias
    head = Head(layer.weight.detach().numpy(), bias.detach().numpy())
    model.set_submodule(name, nn.Identity())
    network = replace(
        network,
        fingerprint=checksum,
        preprocessing=preprocessing,
        model_args=args,
        classes=tuple(classes),
        head_layer=name,
        averaged=weights.averaged,
    )
    artifact = Artifact(store, f"networks/{make_key(network, network.identity)}")
    if not artifact.exists():
        return network.save(artifact, model, head)
    return replace(network, weights=artifact, fingerprint=artifact.read_json(ABOUT)["fingerprint"])


@torch.no_grad()
def _dummy_forward(model: nn.Module, preprocessing: Preprocessing) -> Any:
    """The model's output for a batch of two synthetic images of this input shape."""
    shape = 2, preprocessing.channels, *preprocessing.shape
    return model(torch.linspace(-1, 1, math.prod(shape)).view(shape))


def _accepts(model: nn.Module, preprocessing: Preprocessing) -> bool:
    """Whether the model runs on this input shape and gives one row for each image.

    A model that reshapes its input may run and give more rows.
    """
    try:
        return len(_dummy_forward(model, preprocessing)) == 2
    except (RuntimeError, AssertionError, ValueError):
        return False


def _last_layer(model: nn.Module, arch: str, preprocessing: Preprocessing) -> tuple[str, nn.Linear]:
    """The name and module of the linear layer whose output is the model's, found by running it."""
    layers = {layer: name for name, layer in model.named_modules() if type(layer) is nn.Linear}
    calls: list[tuple[nn.Linear, torch.Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda called, _, out: calls.append((called, out.clone())))
        for layer in layers
    ]
    try:
        logits = _dummy_forward(model, preprocessing)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"{arch} cannot take {preprocessing.sides} px images: {error}") from error
    for hook in hooks:
        hook.remove()
    if not (calls and isinstance(logits, torch.Tensor) and torch.equal(calls[-1][1], logits)):
        raise UserError(
            f"{arch} must return the output of its last nn.Linear, with no softmax after it."
        )
    return layers[calls[-1][0]], calls[-1][0]
