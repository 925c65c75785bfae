"""A detector with all that it takes to score an image, and the folder that stores it."""

import pkgutil
import shutil
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import islice, tee
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from threadpoolctl import ThreadpoolController

from ood_models.data.decoding.decode import UnreadableImage
from ood_models.data.imageset import Encoded, Place
from ood_models.detectors import Detector, load_detector
from ood_models.errors import UserError, list_names
from ood_models.evaluation.calibration import Calibration
from ood_models.evaluation.diagnostics import predicted
from ood_models.evaluation.drift import drift_p
from ood_models.features import extraction
from ood_models.features.embeddings import Features, Head
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import choose_runtime
from ood_models.networks.architectures import user_factory
from ood_models.networks.network import Network
from ood_models.patches.grids import GridEncoder
from ood_models.patches.heatmap import BOX, Heatmap
from ood_models.patches.inspector import Inspector
from ood_models.serving.normal_images import NormalImages
from ood_models.settings.specs import UserCode, require_trust
from ood_models.storage.artifact import MANIFEST, Artifact, checksum, json_bytes, make_key
from ood_models.storage.destination import folder_path, new_folder

ABOUT, NORMAL = "detector.json", "normal.json"
PARTS = (
    ABOUT,
    NORMAL,
    MANIFEST,
    "state",
    "calibration",
    "network-0",
    "network-1",
    "code",
    "patches",
    "images",
)
REGISTRY = "models:/"
ROWS_AT_ONCE, FEW = 64, 8
_thread_pools = cache(ThreadpoolController)

Row = dict[str, Any]


class Result(NamedTuple):
    """An image's row and, if it is readable, its embedding and any heatmap."""

    row: Row
    heatmap: Heatmap | None = None
    embedding: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class SavedDetector:
    """A fitted detector with its networks and calibration: from encoded images to decisions."""

    spec: str
    detector: Detector
    calibration: Calibration
    tpr: float
    networks: tuple[Network, ...]
    precision: str  # Scores move a little with it, so the calibration's is kept.
    normal: list[Place] = field(default_factory=list)  # where some training images were
    device: str = "auto"
    inspector: Inspector | None = None  # if it scores patches too
    images: NormalImages | None = None  # if it can be updated
    origin: dict[str, Any] = field(default_factory=dict)  # when, from what, and any `parent`

    @property
    def columns(self) -> dict[str, str]:
        """The name and Arrow type of each value that a row may have."""
        always = {"score": "double", "p_value": "double", "is_ood": "bool", "error": "string"}
        box = dict.fromkeys(BOX if self.inspector else (), "int64")
        return always | ({"class": "string"} if self.classes else {}) | box

    @property
    def classes(self) -> tuple[str, ...]:
        """What the network's head tells apart. Empty if it has none."""
        return self.networks[0].classes

    @property
    def key(self) -> str:
        """A name that changes whenever any image's row would."""
        networks = [(each.identity, each.preprocessing, each.classes) for each in self.networks]
        arrays = [*self.detector.state.values(), *self.calibration.arrays().values()]
        fitted = self.spec, sorted(checksum(each.tobytes()) for each in arrays), self.tpr
        patches = list(map(checksum, self.inspector.files().values())) if self.inspector else []
        return make_key(extraction.VERSION, fitted, networks, self.precision, *patches)

    @property
    def id(self) -> str:
        """A short name for what was fitted, which stays the same wherever it is copied."""
        return make_key(checksum(self.calibration.scores.tobytes()), self.spec)[:12]

    @property
    def runs_code(self) -> bool:
        """Whether its detector or a network is the user's own Python code."""
        factories = (user_factory(each.architecture) for each in self.networks)
        return any((UserCode.parse(self.spec), *factories))

    @cached_property
    def _loaded(self) -> list[tuple[Encoder, Head | None]]:
        """Each network's encoder and head, built on first use."""
        runtime = choose_runtime(self.device, self.precision)
        return [
            (Encoder(n, runtime, readouts=[self.detector.readout]), n.head()) for n in self.networks
        ]

    @cached_property
    def grid_encoder(self) -> GridEncoder:
        """What reads its patches, built on first use."""
        runtime = choose_runtime(self.device, self.precision)
        return self.require_inspector().encoder(self.networks[0], runtime)

    def seen(self) -> list[str]:
        """The digests of the images that it is known to have been fitted on, normal or bad."""
        return [*(self.images.digests if self.images else ()), *self.origin.get("known_bad", ())]

    def embed(
        self, images: Iterable[Encoded]
    ) -> Generator[np.ndarray | UnreadableImage, None, None]:
        """For each image, what the first network makes of it, or why it has nothing."""
        return self._loaded[0][0].embed(images)

    def features(self, *embeddings: Sequence[np.ndarray] | np.ndarray) -> Features:
        """From each network's embeddings, the unlabelled features that its detector takes."""
        name = self.detector.fitted_on[0] if self.detector.fitted_on else ""
        first, *second = (
            Features(np.array(rows), np.zeros(len(rows), int), name, head)
            for rows, (_, head) in zip(embeddings, self._loaded, strict=False)
        )
        return replace(first, second=second[0] if second else None)

    def drift(self, scores: np.ndarray, embeddings: np.ndarray) -> float:
        """The p-value that a batch with these scores, and a sample of its embeddings, is usual."""
        images, runtime = self.images, choose_runtime(self.device, self.precision)
        # Another arithmetic shifts every embedding alike, which a large batch would show.
        alike = runtime.effective_precision(self.networks[0]) == self.precision
        normal = images.embeddings[images.distinct()] if images and alike else None
        return drift_p(self.calibration.scores, scores, normal, embeddings)

    def require_inspector(self) -> Inspector:
        """What makes the heatmaps, or an error that says how to get some."""
        if not self.inspector:
            raise UserError(
                "This detector scores only whole images, so it has no maps. Fit it again with "
                "--patches bank."
            )
        return self.inspector

    def heatmaps(
        self, images: Iterable[Encoded]
    ) -> Generator[Heatmap | UnreadableImage, None, None]:
        """For each image, its heatmap or why it has none."""
        return self.require_inspector().heatmaps(self.grid_encoder, images)

    def rows(
        self, images: Iterable[Encoded], tpr: float | None = None
    ) -> Generator[Row, None, None]:
        """For each image: score, p_value, is_ood, any class and any box; or else error."""
        with closing(self.results(images, tpr)) as results:
            yield from (each.row for each in results)

    def results(
        self, images: Iterable[Encoded], tpr: float | None = None
    ) -> Generator[Result, None, None]:
        """For each image, its row and what lies behind it."""
        self.calibration.threshold(tpr := self.tpr if tpr is None else tpr)  # It may refuse.
        readers: list[Any] = [encoder.embed for encoder, _ in self._loaded]
        readers += [self.heatmaps] if self.inspector else []
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(read(each)))
                for read, each in zip(readers, tee(images, len(readers)), strict=True)
            ]
            outputs = zip(*streams, strict=True)
            while batch := list(islice(outputs, FEW if self.inspector else ROWS_AT_ONCE)):
                errors = [
                    next((x for x in each if isinstance(x, Exception)), None) for each in batch
                ]
                readable = [each for each, error in zip(batch, errors, strict=True) if not error]
                judged = self._decide(readable, tpr)
                yield from (Result({"error": str(e)}) if e else next(judged) for e in errors)

    def _decide(self, outputs: list[tuple[Any, ...]], tpr: float) -> Iterator[Result]:
        """`results` for readable images, from each one's embeddings and then any heatmap."""
        embedded = [each[: len(self.networks)] for each in outputs]
        maps: list[Any] = [each[-1] if self.inspector else None for each in outputs]
        features = self.features(*zip(*embedded, strict=True))
        # Once woken, NumPy's threads spin on the cores that the next few images need.
        with _thread_pools().limit(limits=1 if len(features) <= FEW else None, user_api="blas"):
            scores = self.detector.score(features)
            scores = self.inspector.scores(scores, maps) if self.inspector else scores
            columns = self.calibration.decide(scores, features, tpr)
        if self.classes:
            columns["class"] = np.array(self.classes)[predicted(features)]
        listed = (each.tolist() for each in columns.values())
        for heatmap, embedding, *values in zip(maps, features.embeddings, *listed, strict=True):
            row = dict(zip(columns, values, strict=True))
            yield Result(row | (heatmap.box() if heatmap else {}), heatmap, embedding)

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write the folder. It appears whole, and an old detector stays until then."""
        folder = check_destination(folder, overwrite)
        with new_folder(folder) as new:
            self._write(new)
            check_destination(folder, overwrite)

    def _write(self, folder: Path) -> None:
        root, fingerprints = Artifact.at(folder), []
        self.detector.save(root / "state")
        self.calibration.save(root / "calibration")
        if self.inspector:
            (root / "patches").write(self.inspector.files())
        if self.images:
            self.images.save(root / "images")
        for number, network in enumerate(self.networks):
            own = replace(network, architecture=_with_code(network.architecture, folder, "network"))
            fingerprints.append(
                own.save(root / f"network-{number}", network.build(), network.head()).fingerprint
            )
        about = {
            "detector": _with_code(self.spec, folder, "detector"),
            "tpr": self.tpr,
            "patches": bool(self.inspector),
            "images": bool(self.images),
            "origin": self.origin,
            "precision": self.precision,
            "networks": fingerprints,
            "features_of": [each.fingerprint for each in self.networks],  # for the feature cache
        }
        root.write({ABOUT: json_bytes(about), NORMAL: json_bytes(self.normal)})

    @classmethod
    def load(cls, folder: str | Path, trust_code: bool = False) -> Self:
        """Open a saved folder. Without `trust_code`, one that names Python code is refused."""
        root = Artifact.at(local_folder(folder))
        try:
            about, normal = root.read_json(ABOUT), root.read_json(NORMAL)
            count = len(about["networks"])
            networks = [Network.load(root / f"network-{n}", trust_code) for n in range(count)]
            if [each.fingerprint for each in networks] != about["networks"]:
                raise UserError(f"{folder} holds a network that its detector was not fitted with.")
            require_trust(UserCode.parse(about["detector"]), trust_code)
            spec = _found_code(about["detector"], root, "detector")
            detector = load_detector(spec, root / "state")
            require_trust(UserCode.parse(detector.readout), trust_code)
            calibration = Calibration.load(root / "calibration")
            inspector = Inspector.load(root / "patches") if about.get("patches") else None
            images = NormalImages.load(root / "images") if about.get("images") else None
        except OSError as error:
            raise UserError(f"{folder} is not a whole saved detector: {error}.") from error
        for number, network in enumerate(networks):
            networks[number] = replace(
                network,
                fingerprint=about["features_of"][number],
                architecture=_found_code(network.architecture, root, "network"),
            )
        places = [(file, row) for file, row in normal]
        fitted = spec, detector, calibration, about["tpr"], tuple(networks), about["precision"]
        return cls(*fitted, places, "auto", inspector, images, about.get("origin", {}))


def local_folder(name: str | Path) -> str | Path:
    """The folder itself or, for `models:/NAME@ALIAS`, a copy from MLflow's registry."""
    if not str(name).startswith(REGISTRY):
        return name
    # By name, since all else here runs without MLflow.
    return pkgutil.resolve_name("mood.infra.tracking.registry:download")(str(name))


def check_destination(folder: str | Path, overwrite: bool) -> Path:
    """The folder's full path, if saving a detector there would destroy nothing unasked."""
    if "://" in str(folder):
        raise UserError("A detector is saved to a local folder. Copy it elsewhere from there.")
    folder = folder_path(folder)
    held = [path.name for path in folder.glob("*") if path.name != ".DS_Store"]
    if others := [name for name in held if name not in PARTS or ABOUT not in held]:
        raise UserError(f"{folder} holds other files ({list_names(others, 3)}). Name a new folder.")
    if held and not overwrite:
        raise UserError(f"{folder} already holds a detector. Pass --overwrite to replace it.")
    return folder


def _with_code(spec: str, folder: Path, kind: str) -> str:
    """Copy the user's file into the folder, and name it from there."""
    if not ((code := UserCode.parse(spec)) and code.file):
        return spec
    (folder / "code").mkdir(exist_ok=True)
    shutil.copyfile(code.file, folder / "code" / f"{kind}.py")
    return code.spec_at(f"code/{kind}.py")


def _found_code(spec: str, folder: Artifact, kind: str) -> str:
    """The spec with the full path of any file that it names, which must be the folder's own."""
    if not (code := UserCode.parse(spec)):
        return spec
    if code.source != f"code/{kind}.py":
        raise UserError(f"{folder.location()} names code outside its own folder: {code.source}.")
    return code.spec_at(folder.location(code.source))
