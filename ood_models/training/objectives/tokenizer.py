"""The discrete VAE that gives masked image modelling its targets: one token for each patch."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from safetensors.torch import load, save
from timm.models import Beit, VisionTransformer
from torch import nn
from torch.nn import functional

from ood_models.errors import UserError
from ood_models.networks.network import Network
from ood_models.settings.recipes import check_range
from ood_models.storage.artifact import Artifact, MissingArtifact, json_bytes
from ood_models.training.objectives.base import Objective, Outputs

ABOUT, WEIGHTS = "tokenizer.json", "tokenizer.safetensors"
LAST_TEMPERATURE = 1 / 2
KL_WEIGHT = 1e-4
CODE_WIDTH, SHARPNESS = 8, 20.0


def patch_size(backbone: nn.Module) -> int:
    """The side of a ViT's or a BEiT's patches. Other networks are refused."""
    if not isinstance(backbone, VisionTransformer | Beit):
        raise UserError(
            f"Masked image modelling needs a ViT or a BEiT, not a {type(backbone).__name__}."
        )
    return backbone.patch_embed.patch_size[0]


class _Residual(nn.Sequential):
    """Two convolutions, added to their input."""

    def __init__(self, width: int, side: int) -> None:
        super().__init__(
            nn.GELU(),
            nn.Conv2d(width, width, side, padding="same"),
            nn.GELU(),
            nn.Conv2d(width, width, 1),
        )

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return maps + super().forward(maps)


class Tokenizer(Objective):
    """Squared error + KL_WEIGHT·KL(q ‖ uniform), through an annealed Gumbel-softmax.

    The objective of DALL·E's tokenizer (Ramesh et al. 2021), which BEiT borrows, on a far smaller
    model. The encoder sees one patch at a time, so a token says nothing about unmasked neighbours.
    Logits are cosines to a few-dimensional codebook, without which most tokens go unused.
    """

    @dataclass(frozen=True, kw_only=True)
    class Options(Objective.Options):
        """How many tokens there are."""

        vocabulary: int = 512

        def __post_init__(self) -> None:
            check_range(self, "vocabulary", zero=False)

    stored_in = "tokenizers"

    def __init__(self, patch: int, vocabulary: int) -> None:
        nn.Module.__init__(self)  # Its backbone is its own encoder, not the network's.
        self.patch, self.vocabulary, width = patch, vocabulary, 16 * min(max(patch, 4), 16)
        self.backbone = nn.Sequential(
            nn.Conv2d(3, width, patch, patch), _Residual(width, 1), nn.Conv2d(width, CODE_WIDTH, 1)
        )
        self.codes = nn.Parameter(torch.randn(vocabulary, CODE_WIDTH))
        self.decoder = nn.Sequential(
            nn.Conv2d(CODE_WIDTH, width, 1),
            _Residual(width, 3),
            nn.Conv2d(width, 3 * patch**2, 1),
            nn.PixelShuffle(patch),
        )

    @classmethod
    def of(
        cls, network: Network, backbone: nn.Module, options: Any, tokenizer: Artifact | None
    ) -> Self:
        return cls(patch_size(backbone), options.vocabulary)

    @classmethod
    def check(cls, network: Network) -> None:
        patch_size(network.build())

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        """(N, vocabulary, rows, columns) logits for each patch."""
        patches = functional.normalize(self.backbone(pixels / 127.5 - 1).float())
        with torch.autocast(pixels.device.type, enabled=False):
            return SHARPNESS * functional.conv2d(patches, self._codes[..., None, None])

    @property
    def _codes(self) -> torch.Tensor:
        """The (vocabulary, CODE_WIDTH) codebook, with rows of length 1."""
        return functional.normalize(self.codes)

    def forward(self, pixels: torch.Tensor, labels: torch.Tensor, done: float) -> Outputs:
        logits = self.logits(pixels)
        if self.training:
            chosen = functional.gumbel_softmax(logits, LAST_TEMPERATURE**done, dim=1)
        else:
            chosen = torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)
        coded = functional.conv2d(chosen, self._codes.T[..., None, None])
        error = (self.decoder(coded).float() - (pixels / 127.5 - 1)).square().mean((1, 2, 3))
        log_q = logits.log_softmax(1)
        kl = (log_q.exp() * log_q).sum(1).mean((1, 2)) + math.log(self.vocabulary)
        return {"loss": error + KL_WEIGHT * kl, "error": error, "usage": chosen.mean((2, 3))}

    def figures(self, means: Outputs) -> dict[str, float]:
        perplexity = torch.special.entr(means.pop("usage")).sum().exp()
        return super().figures(means | {"perplexity": perplexity})

    def save(self, artifact: Artifact, seen: Collection[str], more: Mapping[str, bytes]) -> None:
        state = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        about = {"patch": self.patch, "vocabulary": self.vocabulary}
        artifact.write({WEIGHTS: save(state), ABOUT: json_bytes(about), **more})

    @classmethod
    def load(cls, artifact: Artifact, backbone: nn.Module) -> Self:
        """A trained tokenizer, whose patches must be the size of `backbone`'s."""
        try:
            tokenizer = cls(**artifact.read_json(ABOUT))
            tokenizer.load_state_dict(load(artifact.read(WEIGHTS)))
        except MissingArtifact as error:
            raise UserError(f"Not a tokenizer from `mood train tokenizer`: {error}.") from error
        if tokenizer.patch != patch_size(backbone):
            raise UserError(
                f"The tokenizer's patches are {tokenizer.patch} px and the backbone's "
                f"{patch_size(backbone)} px. Train a tokenizer with this backbone."
            )
        return tokenizer
