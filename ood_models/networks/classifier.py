"""A classifier that the user trained, parted into a backbone and a head."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ood_models.errors import UserError, some
from ood_models.features import Head
from ood_models.networks.architectures import create
from ood_models.networks.network import Network
from ood_models.networks.preprocessing import Preprocessing
from ood_models.networks.resolve import describe
from ood_models.networks.weights import fingerprint, read_weights
from ood_models.specs import absolute
from ood_models.store import Artifact, make_key


def import_classifier(
    arch: str, checkpoint: str, preprocessing: Preprocessing, classes: Sequence[str], store: str
) -> Network:
    """`arch` is a name, `module:factory` or `file.py:factory`; `classes` are in logit order."""
    if ":" in arch:
        network = Network(arch, absolute(arch), "", "", preprocessing)
    else:
        network = describe(arch, preprocessing.size)
    path, args = Path(checkpoint).expanduser(), network.model_args | {"num_classes": len(classes)}
    network = replace(
        network,
        fingerprint=fingerprint(path),
        preprocessing=preprocessing,
        model_args=args,
        classes=tuple(classes),
    )
    model = create(network.architecture, args).eval()
    place = Artifact(store, f"networks/{make_key(network, network.identity)}")
    if place.exists():
        return Network.load(place)
    try:
        model.load_state_dict(_unprefixed(read_weights(path), model))
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(
            f"{path} does not fit {arch} with {len(classes)} classes: {reason}"
        ) from error
    name, layer = _last_layer(model, arch, preprocessing.size)
    if layer.out_features != len(classes):
        raise UserError(
            f"{arch} has {layer.out_features} outputs, and the classes are: {some(classes)}. "
            "List one for each output with --class-order."
        )
    bias = torch.zeros(len(classes)) if layer.bias is None else layer.bias
    head = Head(layer.weight.detach().numpy(), bias.detach().numpy())
    model.set_submodule(name, nn.Identity())
    return replace(network, head_layer=name).save(place, model, head)


def _unprefixed(state: dict[str, torch.Tensor], model: nn.Module) -> dict[str, torch.Tensor]:
    """Lightning and torch.compile save the model's weights below a name such as `model.`."""
    wanted = [name for name in model.state_dict() if not name.endswith("num_batches_tracked")]
    if not wanted or all(name in state for name in wanted):
        return state
    prefixes = [name.removesuffix(wanted[0]) for name in state if name.endswith(f".{wanted[0]}")]
    whole = [prefix for prefix in prefixes if all(prefix + name in state for name in wanted)]
    if len(whole) > 1:
        raise UserError(f"The checkpoint holds several models ({some(whole)}). Save one alone.")
    if not whole:
        return state
    return {k.removeprefix(whole[0]): v for k, v in state.items() if k.startswith(whole[0])}


def _last_layer(model: nn.Module, arch: str, size: int) -> tuple[str, nn.Linear]:
    """The linear layer whose output is the model's, found by running it."""
    layers = {layer: name for name, layer in model.named_modules() if type(layer) is nn.Linear}
    calls: list[tuple[nn.Linear, torch.Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda called, _, out: calls.append((called, out.clone())))
        for layer in layers
    ]
    try:
        with torch.no_grad():
            logits = model(torch.linspace(-1, 1, 6 * size * size).view(2, 3, size, size))
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{arch} cannot take {size} px colour images: {error}") from error
    for hook in hooks:
        hook.remove()
    if not (calls and isinstance(logits, torch.Tensor) and torch.equal(calls[-1][1], logits)):
        raise UserError(
            f"{arch} must return the output of its last nn.Linear, with no softmax after it."
        )
    return layers[calls[-1][0]], calls[-1][0]
