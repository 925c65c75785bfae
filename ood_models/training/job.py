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
from ood_models.settings.specs import code_version
from ood_models.storage.artifact import Artifact, checksum, make_key
from ood_models.training.objectives.base import Objective
from ood_models.training.objectives.tokenizer import WEIGHTS
from ood_models.training.validation import Validation

VERSION = 1  # Raise it when a change to the loop or to an objective changes their results.
HISTORY = "history.json"
LARGE_MODEL = 200_000_000
# Stored checkpoints and networks are found by a key in which every recipe had all of these.
KEYED_OPTIONS = {
    **{"head": "linear", "label_smoothing": 0.0, "gamma": 2.0, "vocabulary": 512},
    **{"omega": 0.005, "omega_from": 0.3, "omega_full": 0.4, "centre_scaled": True},
    "mask_ratio": 0.4,
}
# It had none of these.
UNKEYED_VALUES = {
    **{"nesterov": True, "bias": True, "replica": 0, "scale": 40.0},
    **{"decay": "cosine", "momentum": 0.9, "beta2": 0.999},
}


@dataclass(frozen=True)
class Job:
    """A recipe, the network that it starts from, its images and its hardware."""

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
    validation: Validation | None = None  # in a search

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
        """Check the job, and list its images in `store`."""
        check_job(recipe, train, workers)
        seed = recipe.seed(seed)
        values = KEYED_OPTIONS | recipe.given | recipe.values()
        values = {k: v for k, v in values.items() if (k, v) not in UNKEYED_VALUES.items()}
        values["loss"] = code_version(recipe.loss) + recipe.loss.rpartition(":")[2]
        targets = tokenizer and checksum(tokenizer.read(WEIGHTS))
        data = train.fingerprint, held_out.fingerprint
        where = {"device": runtime.device, "precision": runtime.precision}
        key = make_key(VERSION, values, network.identity, data, seed, where, workers, targets)
        lists = [(s if s.random_access else pack(s, store)).save(store) for s in (train, held_out)]
        return cls(recipe, network, lists[0], lists[1], seed, runtime, workers, tokenizer, key)

    def trial(self, values: dict[str, float], validation: Validation) -> Self:
        """This job as a search's trial, with other `values` in its recipe."""
        recipe = Recipe.of(**self.recipe.values() | dict[str, Any](values))
        key = make_key(self.key, values, validation.key)
        return replace(self, recipe=recipe, key=key, validation=validation)

    @property
    def work(self) -> Artifact:
        """The folder of its checkpoints, as `<attempt>/<step>`, until the result is written."""
        return Artifact(self.train.store, f"training/{self.key}")

    @property
    def result(self) -> Artifact:
        """Where the trained network or tokenizer goes."""
        return Artifact(self.train.store, f"{self.recipe.objective.stored_in}/{self.key}")

    def last_checkpoint(self) -> Artifact | None:
        """The undamaged checkpoint with the most steps, from any earlier attempt."""
        found = [each for attempt in self.work.children() for each in attempt.children()]
        found.sort(key=lambda each: each.key.rpartition("/")[2], reverse=True)
        return next(filter(Artifact.exists, found), None)

    def points(self) -> list[dict[str, float]]:
        """The stored points of its curves: the result's, or else the last checkpoint's."""
        if self.result.exists():
            return self.result.read_json(HISTORY)["points"]
        checkpoint = self.last_checkpoint()
        return checkpoint.read_json(HISTORY)["history"]["points"] if checkpoint else []

    def objective(self, classes: tuple[str, ...]) -> Objective:
        """Build the backbone and the recipe's objective, for images of these classes."""
        recipe, network = self.recipe, replace(self.network, classes=classes)
        rates = {"drop_path_rate": recipe.drop_path}
        if network.architecture == "wrn":
            rates = {"drop_rate": recipe.dropout}
        backbone: Any = network.build(**{name: rate for name, rate in rates.items() if rate})
        if self.runtime.device == "cpu" and self.runtime.precision != "float32":
            unfuse_attention(backbone)
        large = sum(each.numel() for each in backbone.parameters()) > LARGE_MODEL
        recompute = large if recipe.recompute is None else recipe.recompute
        if recompute and hasattr(backbone, "set_grad_checkpointing"):
            backbone.set_grad_checkpointing()
        torch.manual_seed(self.seed)
        return recipe.objective.of(network, backbone, recipe.options, self.tokenizer)


def check_job(recipe: Recipe, images: ImageSet, workers: int) -> None:
    """Refuse a classifier of one class, and a batch that is too small to share out."""
    if recipe.objective.supervised and len(images.classes) < 2:
        raise UserError(
            "A one-way head has zero loss whatever the network does, so it would learn nothing. "
            "The training data must name two classes or more, even if only one is trained on."
        )
    fewest = workers * recipe.accumulate * recipe.objective.fewest_images
    if (batch := min(recipe.batch_size, len(images))) < fewest:
        raise UserError(
            f"A batch of {batch} images cannot be shared by {workers} workers in "
            f"{recipe.accumulate} passes each. That takes {fewest}: lower --workers or "
            "--accumulate, or raise --batch-size."
        )
