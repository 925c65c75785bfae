"""One training stage, described so that any process can run it, continue it or find its result."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from ood_models.data.imageset import ImageSet
from ood_models.data.packs import pack
from ood_models.errors import UserError
from ood_models.inference.runtime import Runtime
from ood_models.networks.architectures import unfuse_attention
from ood_models.networks.network import Network
from ood_models.settings.recipes import Recipe
from ood_models.storage.artifact import Artifact, MissingArtifact, checksum, make_key
from ood_models.training.objectives import tokenizer as tokens
from ood_models.training.objectives.base import Objective
from ood_models.training.objectives.cross_entropy import Classification
from ood_models.training.objectives.masked_tokens import MaskedTokens, patch_size

VERSION = 1  # Raise it when a change to the loop or to an objective changes their results.
HISTORY = "history.json"
LARGE_MODEL = 200_000_000


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    network: Network
    train: Artifact
    held_out: Artifact
    seed: int
    runtime: Runtime
    workers: int
    tokenizer: Artifact | None
    key: str  # names all of the above, wherever the images and weights are kept
    save_every: float = 60.0
    stop_after: int | None = None  # An epoch at which to pause, with a usable network.

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        network: Network,
        train: ImageSet,
        held_out: ImageSet,
        store: str,
        runtime: Runtime,
        seed: int = 0,
        workers: int = 1,
        tokenizer: Artifact | None = None,
    ) -> Self:
        check_job(recipe, len(train), len(train.classes), workers)
        targets = tokenizer and checksum(tokenizer.read(tokens.WEIGHTS))
        data = train.fingerprint, held_out.fingerprint
        where = {"device": runtime.device, "precision": runtime.precision}
        key = make_key(VERSION, recipe, network.identity, data, seed, where, workers, targets)
        lists = [(s if s.random_access else pack(s, store)).save(store) for s in (train, held_out)]
        return cls(recipe, network, lists[0], lists[1], seed, runtime, workers, tokenizer, key)

    @property
    def work(self) -> Artifact:
        """Holds the checkpoints and the history so far, until the result is written."""
        return Artifact(self.train.store, f"training/{self.key}")

    @property
    def result(self) -> Artifact:
        kind = "tokenizers" if self.recipe.loss == "vae" else "networks"
        paused = f"-epoch-{self.stop_after}" if self.pauses else ""
        return Artifact(self.train.store, f"{kind}/{self.key}{paused}")

    @property
    def pauses(self) -> bool:
        return self.stop_after is not None and self.stop_after < self.recipe.epochs

    def history(self) -> dict[str, Any] | None:
        """`steps` in all, `points` of the curves so far, and any `unreadable` images."""
        for place in (self.result, self.work / "history"):
            try:
                return place.read_json(HISTORY)
            except MissingArtifact:
                continue
        return None

    def objective(self, classes: tuple[str, ...]) -> Objective:
        recipe, network = self.recipe, self.network
        rates = {"drop_path_rate": recipe.drop_path}
        if network.architecture == "wrn":
            rates = {"drop_rate": recipe.dropout}
        backbone: Any = network.build(**{name: rate for name, rate in rates.items() if rate})
        if self.runtime.device == "cpu" and self.runtime.precision != "float32":
            unfuse_attention(backbone)
        large = sum(each.numel() for each in backbone.parameters()) > LARGE_MODEL
        if (large if recipe.recompute is None else recipe.recompute) and hasattr(
            backbone, "set_grad_checkpointing"
        ):
            backbone.set_grad_checkpointing()
        torch.manual_seed(self.seed)
        if recipe.loss == "vae":
            return tokens.Tokenizer(patch_size(backbone), recipe.vocabulary)
        if recipe.supervised:
            return Classification(replace(network, classes=classes), backbone, recipe)
        if self.tokenizer is None:
            raise UserError("Masked image modelling needs a tokenizer.")
        return MaskedTokens(
            network, backbone, read_tokenizer(self.tokenizer, backbone), recipe.mask_ratio
        )


def check_job(recipe: Recipe, images: int, classes: int, workers: int) -> None:
    if recipe.supervised and classes < 2:
        raise UserError(
            "A one-way head has zero loss whatever the network does, so it would learn nothing. "
            "The training data must name two classes or more, even if only one is trained on."
        )
    if (batch := min(recipe.batch_size, images)) < workers * recipe.accumulate:
        raise UserError(
            f"A batch of {batch} images cannot be shared by {workers} workers in "
            f"{recipe.accumulate} passes each. Lower --workers or --accumulate."
        )


def read_tokenizer(place: Artifact, backbone: torch.nn.Module) -> tokens.Tokenizer:
    try:
        tokenizer = tokens.Tokenizer.load(place)
    except MissingArtifact as error:
        raise UserError(f"Not a tokenizer from `mood train tokenizer`: {error}.") from error
    if tokenizer.patch != patch_size(backbone):
        raise UserError(
            f"The tokenizer's patches are {tokenizer.patch} px and the backbone's "
            f"{patch_size(backbone)} px. Train a tokenizer with this backbone."
        )
    return tokenizer
