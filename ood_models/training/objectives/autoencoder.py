"""A plain autoencoder, whose codes a one-class SVM reads."""

from typing import Any

from torch import Tensor, nn

from ood_models.errors import UserError
from ood_models.networks.network import Network
from ood_models.networks.small import ENCODER, Decoder
from ood_models.training.objectives.base import Objective, Outputs


class WithDecoder(Objective):
    """An objective whose decoder mirrors the backbone, which must be the small encoder."""

    passes = 2

    @classmethod
    def check(cls, network: Network) -> None:
        if network.architecture != ENCODER:
            raise UserError(
                f"{cls.__name__} trains the small encoder, not {network.name}. Pass an --arch "
                "such as encoder-64-256."
            )

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The encoder's width, code length and image side, as `Decoder` takes them."""
        args = self.network.model_args
        return args["width"], args["code"], args["img_size"]


class Autoencoder(WithDecoder):
    """The mean squared error of Dec(tanh(Enc(x))) against x (Golan and El-Yaniv 2018)."""

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        self.decoder = Decoder(*self.sizes)

    def forward(self, pixels: Tensor, labels: Tensor, done: float) -> Outputs:
        rebuilt = self.decoder(self.features(pixels).tanh()).float()
        errors = rebuilt - self.network.preprocessing.normalise(pixels)
        return {"loss": errors.square().mean((1, 2, 3))}
