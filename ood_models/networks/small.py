"""The small convolutional encoder and decoder that OC-SVM, DAGMM, DSEBM and ADGAN share."""

from typing import Any

import torch
from torch import nn

from ood_models.errors import UserError

ENCODER = "encoder"
STRIDE = 8  # of the three layers together


class SmallEncoder(nn.Module):
    """Three 3 × 3 convolutions of stride 2, then a linear layer: (N, 3, side, side) to (N, code).

    They have `width`, 2·`width` and 4·`width` channels (Golan and El-Yaniv 2018).
    """

    def __init__(self, width: int, code: int, img_size: int, num_classes: int = 0) -> None:
        super().__init__()
        if img_size % STRIDE:
            raise UserError(f"The small encoder needs an --image-size divisible by {STRIDE}.")
        self.width, layers = width, []
        for inputs, outputs in (3, width), (width, 2 * width), (2 * width, 4 * width):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), *_activation(outputs)]
        self.layers = nn.Sequential(*layers)
        self.code = nn.Linear(4 * width * (img_size // STRIDE) ** 2, code)
        self.fc = nn.Linear(code, num_classes) if num_classes else nn.Identity()

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """Patterns that group the parameters into layers, for timm's layer-wise rate decay."""
        return {"stem": r"^layers\.[01]\.", "blocks": r"^layers"}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.fc(self.code(self.layers(images).flatten(1)))


class Decoder(nn.Sequential):
    """The encoder's mirror image: (N, code) to (N, 3, side, side) values from −1 to 1."""

    def __init__(self, width: int, code: int, side: int) -> None:
        def doubling(inputs: int, outputs: int, bias: bool = False) -> nn.Module:
            return nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, output_padding=1, bias=bias)

        cells = side // STRIDE
        super().__init__(
            nn.Linear(code, 4 * width * cells**2),
            nn.Unflatten(1, (4 * width, cells, cells)),
            *_activation(4 * width),
            doubling(4 * width, 2 * width),
            *_activation(2 * width),
            doubling(2 * width, width),
            *_activation(width),
            doubling(width, 3, bias=True),
            nn.Tanh(),
        )
        self.code_width = code


def _activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU()]
