"""Models with random weights: ours for 32 px images, timm's, or from the user's own factory."""

import inspect
import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from ood_models.errors import UserError, unknown_name
from ood_models.networks.parts import PARTS, build_parts
from ood_models.networks.small import ENCODER, SmallEncoder
from ood_models.settings.specs import UserCode, require_trust

RESNETS = ("resnet18-32", "resnet34-32", "resnet50-32")  # with a 3 × 3 stem and no max-pooling
BUILTIN = ("wrn-40-2", "wrn-16-2", *RESNETS, "vit-4-96", "encoder-64-256")
"""Examples: `wrn-DEPTH-WIDTH`, `vit-DEPTH-WIDTH` and `encoder-WIDTH-CODE` take other numbers."""

TORCHVISION = "torchvision.models:"
# The arguments through which timm or torchvision would open a file or make a connection.
LOADING_ARGUMENTS = re.compile("pretrained|checkpoint|cache|weights")


def builtin_architecture(name: str) -> tuple[str, dict[str, Any]] | None:
    """The (architecture, arguments) for `create` if `name` is a 32 px model of ours, else None."""
    if name in RESNETS:
        return name, {}
    if found := re.fullmatch(rf"{ENCODER}-([1-9]\d*)-([1-9]\d*)", name):
        return ENCODER, {"width": int(found[1]), "code": int(found[2]), "img_size": 32}
    found = re.fullmatch(r"(wrn|vit)-(\d+)-(\d+)", name)
    if not found:
        return None
    depth, width = int(found[2]), int(found[3])
    if found[1] == "wrn":
        if depth < 10 or depth % 6 != 4 or not width:
            raise UserError(f"{name}: a WRN's depth is 10, 16, 22…, and its width 1 or more.")
        return "wrn", {"depth": depth, "width": width}
    if not depth or not width or width % 32:
        raise UserError(f"{name}: a ViT's depth is 1 or more, and its width a multiple of 32.")
    shape = {"depth": depth, "embed_dim": width, "num_heads": width // 32}
    # The mean of the patch tokens, as BEiT has it: masked modelling never trains a class token.
    return "vit_tiny_patch16_224", shape | {"img_size": 32, "patch_size": 4, "global_pool": "avg"}


def user_factory(architecture: str) -> UserCode | None:
    """The user's code that `create` runs for this name; None for ours, timm's and torchvision's."""
    if architecture in (TORCHVISION + name for name in torchvision.models.list_models()):
        return None
    return UserCode.parse(architecture, modules=True)


def check_safe_to_build(architecture: str, args: Mapping[str, Any], trust_code: bool) -> None:
    """Refuse a model described in a file if building it would run untrusted code or load files."""
    require_trust(user_factory(architecture), trust_code)
    if loading := [name for name in args if LOADING_ARGUMENTS.search(name)]:
        raise UserError(f"A stored model must not have the argument {loading[0]}.")


def create(architecture: str, args: dict[str, Any]) -> nn.Module:
    """Build the model with random weights: ours, timm's, torchvision's or a user's factory's."""
    if PARTS in args:
        model: Any = create(architecture, {k: v for k, v in args.items() if k != PARTS})
        model.add_module(PARTS, build_parts(args[PARTS]))
        return model
    if architecture == "wrn":
        return WideResNet(**args)
    if architecture == ENCODER:
        return SmallEncoder(**args)
    if architecture in RESNETS:
        model = timm.create_model(architecture.removesuffix("-32"), **args)
        model.conv1, model.maxpool = _conv(3, 64, 3), nn.Identity()
        return model
    if not (code := user_factory(architecture)):
        if architecture.startswith(TORCHVISION):
            return torchvision.models.get_model(architecture.removeprefix(TORCHVISION), **args)
        if not timm.is_model(architecture):
            raise unknown_name("architecture", architecture, timm.list_models())
        return timm.create_model(architecture, **args)
    factory = code.load()
    try:
        params = inspect.signature(factory).parameters.values()
        takes_classes = any(p.name == "num_classes" or p.kind is p.VAR_KEYWORD for p in params)
        return factory(**args) if takes_classes else factory()
    except Exception as error:
        raise UserError(
            f"{architecture} must return a model when called with num_classes or with nothing. "
            f"It raised {type(error).__name__}: {error}"
        ) from error


def load_weights(model: nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """Load strictly, except that the first convolution may have been made to take one channel."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d):
            weight = state.get(f"{name}.weight")
            if weight is not None and weight.shape == layer.weight[:, :1].shape:
                layer.weight = nn.Parameter(layer.weight[:, :1].clone())
            break
    model.load_state_dict(state)


def unfuse_attention(model: nn.Module) -> None:
    """Turn off fused attention, which in 16 bits on a CPU takes twice as long as two matmuls."""
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False  # type: ignore[assignment]


def _conv(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Conv2d:
    """A Kaiming-initialised `side` × `side` convolution with "same" padding and no bias."""
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class _Dropout(nn.Dropout):
    """Dropout for (N, C, H, W) maps that, on a CPU, gets eight mask values from each random draw.

    PyTorch's own mask takes 40% of a WRN's step there. The rate is rounded to a multiple of 1/256.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not (self.training and 0 < self.p < 0.99 and input.is_cpu):
            return super().forward(input)
        kept, maps = round(256 * (1 - self.p)), input.permute(0, 2, 3, 1)
        draws = torch.empty(maps.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
        mask = draws.view(torch.uint8)[: maps.numel()].view(maps.shape) <= kept - 1
        return (maps * mask.to(maps.dtype)).mul_(256 / kept).permute(0, 3, 1, 2)


class _Block(nn.Module):
    """A pre-activation residual block: two 3 × 3 convolutions, with dropout between them."""

    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), _conv(outputs, outputs, 3)
        self.convShortcut = _conv(inputs, outputs, 1, stride) if inputs != outputs else None
        self.dropout = _Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        active = self.bn1(x).relu_()
        residual = self.conv2(self.dropout(self.bn2(self.conv1(active)).relu_()))
        return residual.add_(self.convShortcut(active) if self.convShortcut else x)


class WideResNet(nn.Module):
    """Pre-activation WRN (Zagoruyko and Komodakis 2016): (N, 3, 32, 32) to (N, 64·width).

    Layers have the names that released OOD checkpoints use, so that those load.
    """

    def __init__(
        self, depth: int, width: int, num_classes: int = 0, drop_rate: float = 0.0
    ) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
            blocks = [_Block(inputs, outputs, stride, drop_rate)]
            blocks += [_Block(outputs, outputs, 1, drop_rate) for _ in range((depth - 10) // 6)]
            return nn.Sequential(OrderedDict(layer=nn.Sequential(*blocks)))

        self.conv1 = _conv(3, 16, 3)
        self.block1 = stage(16, 16 * width, 1)
        self.block2 = stage(16 * width, 32 * width, 2)
        self.block3 = stage(32 * width, 64 * width, 2)
        self.bn1 = nn.BatchNorm2d(64 * width)
        self.fc = nn.Linear(64 * width, num_classes) if num_classes else nn.Identity()

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """Patterns that group the parameters into layers, for timm's layer-wise rate decay."""
        return {"stem": r"^conv1", "blocks": r"^block(\d)\.layer\.(\d+)"}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        maps = self.block3(self.block2(self.block1(self.conv1(images))))
        return self.fc(self.bn1(maps).relu_().mean((2, 3)))
