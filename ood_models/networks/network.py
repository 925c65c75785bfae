"""A backbone with its weights, its preprocessing and any head; and its saved form."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import safetensors.numpy
import safetensors.torch
import timm
import torch

from ood_models.errors import UserError
from ood_models.features.embeddings import Head, HeadKind
from ood_models.networks.architectures import check_safe_to_build, create, load_weights
from ood_models.networks.checkpoints import Weights, read_weights
from ood_models.networks.layouts import from_beit_pretraining
from ood_models.networks.preprocessing import Preprocessing
from ood_models.networks.weights import WEIGHTS, file_checksum, fingerprint
from ood_models.settings.specs import code_version
from ood_models.storage.artifact import Artifact, checksum, json_bytes, make_key, parquet_bytes

ABOUT, HEAD, SEEN = "network.json", "head.safetensors", "seen.parquet"


@dataclass(frozen=True)
class Network:
    """A small description from which any process can build the same model."""

    name: str
    architecture: str
    weights: str | Artifact  # a released or user's file, or a network that we saved
    fingerprint: str
    preprocessing: Preprocessing
    model_args: dict[str, Any] = field(default_factory=dict)
    saw_imagenet_labels: bool = False
    classes: tuple[str, ...] = ()  # what the head tells apart; empty if there is no head
    head_kind: HeadKind = "linear"
    head_scale: float = 1.0
    head_layer: str | None = None  # in a user's classifier, the layer that we cut off
    averaged: str = ""  # the entry of averaged weights that was taken from the user's checkpoint

    @property
    def identity(self) -> tuple[Any, ...]:
        """All that decides the features, and nothing about where the weights are kept."""
        own_code = code_version(self.architecture)
        known = own_code or self.architecture, self.model_args, self.fingerprint
        return *known, self.preprocessing.identity, *filter(None, [self.averaged])

    @property
    def notes(self) -> list[str]:
        """What the user should hear about how the weights and the pixels were read."""
        averaged = [f"The checkpoint's averaged weights ({self.averaged}) are used."]
        return (averaged if self.averaged else []) + self.preprocessing.notes

    def build(self, **training: float) -> torch.nn.Module:
        """The model without a classifier, in evaluation mode: (N, 3, size, size) to (N, d).

        `training` may hold timm's `drop_rate` and `drop_path_rate`.
        """
        args = {"num_classes": 0} | self.model_args | training
        if isinstance(self.weights, str):
            return self._build_released(self.weights, args).eval()
        model = create(self.architecture, args)
        if self.head_layer:
            model.set_submodule(self.head_layer, torch.nn.Identity())
        load_weights(model, safetensors.torch.load(self.weights.read(WEIGHTS)))
        return model.eval()

    def head(self) -> Head | None:
        """The classifier's last layer, if it has one."""
        if not self.classes or isinstance(self.weights, str):
            return None
        arrays = safetensors.numpy.load(self.weights.read(HEAD))
        return Head(arrays["weight"], arrays["bias"], self.head_kind, self.head_scale)

    def seen(self) -> set[str]:
        """The digests of the images that our own training stages showed it."""
        if isinstance(self.weights, str) or SEEN not in self.weights.names():
            return set()
        return set(self.weights.read_table(SEEN)["digest"].to_pylist())

    def save(
        self,
        artifact: Artifact,
        model: torch.nn.Module,
        head: Head | None = None,
        seen: Collection[str] = (),
        more: Mapping[str, bytes] | None = None,
    ) -> Self:
        """This description with `model`'s weights, as it then loads from `artifact`."""
        state = {name: t.cpu().contiguous().clone() for name, t in model.state_dict().items()}
        files = {WEIGHTS: safetensors.torch.save(state)}
        saved = replace(self, classes=())
        if head:
            files[HEAD] = safetensors.numpy.save({"weight": head.weight, "bias": head.bias})
            saved = replace(self, head_kind=head.kind, head_scale=head.scale)
        about = asdict(saved) | {"fingerprint": make_key(*map(checksum, files.values()))}
        del about["weights"]
        if seen:
            files[SEEN] = parquet_bytes(pa.table({"digest": sorted(seen)}))
        artifact.write({**files, ABOUT: json_bytes(about), **(more or {})})
        return self.load(artifact, trust_code=True)

    def copied_to(self, store: str) -> Self:
        """The same network with its weights in `store`, where other machines can read them."""
        if isinstance(self.weights, Artifact) and self.weights.store == store:
            return self
        place = Artifact(store, f"weights/{make_key(self.identity, self.classes)}")
        if not place.exists():
            self.save(place, self.build(), self.head(), self.seen())
        return replace(self, weights=place)

    @classmethod
    def load(cls, artifact: Artifact, trust_code: bool = False) -> Self:
        """A saved network. Its fingerprint is recomputed, so it cannot claim another's features."""
        files = artifact.checksums()
        own = make_key(*(files[name] for name in (WEIGHTS, HEAD) if name in files))
        about = artifact.read_json(ABOUT) | {"weights": "", "fingerprint": own}
        return replace(cls.of(about, "", trust_code), weights=artifact)

    @classmethod
    def of(cls, about: Mapping[str, Any], store: str, trust_code: bool = False) -> Self:
        """From its fields as stored JSON. Saved weights are looked for in `store`."""
        check_safe_to_build(about["architecture"], about["model_args"], trust_code)
        values, steps = (
            {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in each.items()
            }
            for each in (about, {"pixel_range": None} | about["preprocessing"])
        )
        values.pop("perturbation", None)  # Earlier runs kept ODIN's step here as well.
        if not isinstance(about["weights"], str):
            was = Artifact(**about["weights"])
            values["weights"] = Artifact(store, was.key) if was.key else was
        return cls(**values | {"preprocessing": Preprocessing(**steps)})  # type: ignore[arg-type]

    def skeleton(self) -> torch.nn.Module:
        """The model's layers and their shapes, with no memory for weights."""
        with torch.device("meta"):
            return create(self.architecture, self.model_args | {"num_classes": 0})

    def read_file(self, averaged: bool) -> Weights:
        """This timm model's part of the file that `weights` names."""
        return read_weights(Path(str(self.weights)), self.skeleton().state_dict(), averaged)

    def _build_released(self, file: str, args: dict[str, Any]) -> torch.nn.Module:
        """Through timm's loader, which also resizes position embeddings."""
        path, averaged = Path(file), bool(self.averaged)
        if self.fingerprint not in ("", file_checksum(path), fingerprint(path, averaged)):
            raise UserError(f"{file} has changed since it was used. Run the command again.")
        state = from_beit_pretraining(self.read_file(averaged).state)
        config = timm.models.get_pretrained_cfg(self.architecture)
        named = (config and config.classifier) or ()
        heads = (named,) if isinstance(named, str) else named
        state = {k: v for k, v in state.items() if k.rpartition(".")[0] not in heads}
        try:
            if not state:
                raise RuntimeError("it holds no backbone weights")
            # timm loads strictly only if the weights are said to have the model's class count.
            overlay = {"state_dict": state, "num_classes": 0, "label_offset": 0}
            return timm.create_model(
                self.architecture, pretrained=True, pretrained_cfg_overlay=overlay, **args
            )
        except (RuntimeError, AssertionError, AttributeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(
                f"{file} does not fit {self.architecture} at {self.preprocessing.size} px: {reason}"
            ) from error
