"""A detector with all that it takes to score an image, and the folder that stores it."""

import shutil
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import islice, tee
from pathlib import Path
from typing import Any, Self

import numpy as np
from threadpoolctl import ThreadpoolController

from ood_models.data.imageset import Encoded
from ood_models.detectors import Detector, make_detector
from ood_models.errors import UserError, list_names
from ood_models.evaluation.calibration import Calibration
from ood_models.evaluation.diagnostics import predicted
from ood_models.features import extraction
from ood_models.features.embeddings import Features, Head
from ood_models.inference.encoder import Embedding, Encoder
from ood_models.inference.runtime import choose_runtime
from ood_models.networks.architectures import user_factory
from ood_models.networks.network import Network
from ood_models.settings.specs import UserCode, require_trust
from ood_models.storage.artifact import MANIFEST, Artifact, checksum, json_bytes, make_key
from ood_models.storage.destination import new_folder

ABOUT, NORMAL = "detector.json", "normal.json"
PARTS = (ABOUT, NORMAL, MANIFEST, "state", "calibration", "network-0", "network-1", "code")
ROWS_AT_ONCE, FEW = 64, 8
_thread_pools = cache(ThreadpoolController)

Row = dict[str, Any]
Place = tuple[str, int]
"""An image's file, and its row there if that is Parquet."""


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
        return make_key(extraction.VERSION, fitted, networks, self.precision)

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

    def rows(
        self, images: Iterable[Encoded], tpr: float | None = None
    ) -> Generator[Row, None, None]:
        """For each image: score, p_value, is_ood and any class; or, if it is unreadable, error."""
        self.calibration.threshold(tpr := self.tpr if tpr is None else tpr)  # It may refuse.
        copies = tee(images, len(self.networks))
        streams = [
            encoder.embed(each) for (encoder, _), each in zip(self._loaded, copies, strict=True)
        ]
        with closing(streams[0]), closing(streams[-1]):
            embedded = zip(*streams, strict=True)
            while batch := list(islice(embedded, ROWS_AT_ONCE)):
                judged = self._decide([e for e in batch if isinstance(e[0], np.ndarray)], tpr)
                for first, *_ in batch:
                    yield next(judged) if isinstance(first, np.ndarray) else {"error": str(first)}

    def _decide(self, embedded: list[tuple[Embedding, ...]], tpr: float) -> Iterator[Row]:
        """The rows of readable images, from each one's embedding by each network."""
        name = self.detector.fitted_on[0] if self.detector.fitted_on else ""
        first, *second = (
            Features(np.array(rows), np.zeros(len(rows), int), name, head)
            for rows, (_, head) in zip(zip(*embedded, strict=True), self._loaded, strict=True)
        )
        features = replace(first, second=second[0] if second else None)
        # Once woken, NumPy's threads spin on the cores that the next few images need.
        with _thread_pools().limit(limits=1 if len(first) < FEW else None, user_api="blas"):
            columns = self.calibration.decide(self.detector.score(features), features, tpr)
        if self.classes:
            columns["class"] = np.array(self.classes)[predicted(features)]
        for values in zip(*(column.tolist() for column in columns.values()), strict=True):
            yield dict(zip(columns, values, strict=True))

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
        for number, network in enumerate(self.networks):
            own = replace(network, architecture=_with_code(network.architecture, folder, "network"))
            fingerprints.append(
                own.save(root / f"network-{number}", network.build(), network.head()).fingerprint
            )
        about = {
            "detector": _with_code(self.spec, folder, "detector"),
            "tpr": self.tpr,
            "precision": self.precision,
            "networks": fingerprints,
            "features_of": [each.fingerprint for each in self.networks],  # for the feature cache
        }
        root.write({ABOUT: json_bytes(about), NORMAL: json_bytes(self.normal)})

    @classmethod
    def load(cls, folder: str | Path, trust_code: bool = False) -> Self:
        """Open a saved folder. Without `trust_code`, one that names Python code is refused."""
        root = Artifact.at(folder)
        try:
            about, normal = root.read_json(ABOUT), root.read_json(NORMAL)
            count = len(about["networks"])
            networks = [Network.load(root / f"network-{n}", trust_code) for n in range(count)]
            if [each.fingerprint for each in networks] != about["networks"]:
                raise UserError(f"{folder} holds a network that its detector was not fitted with.")
            require_trust(UserCode.parse(about["detector"]), trust_code)
            spec = _found_code(about["detector"], root, "detector")
            detector = make_detector(spec).load(root / "state")
            require_trust(UserCode.parse(detector.readout), trust_code)
            calibration = Calibration.load(root / "calibration")
        except OSError as error:
            raise UserError(f"{folder} is not a whole saved detector: {error}.") from error
        for number, network in enumerate(networks):
            networks[number] = replace(
                network,
                fingerprint=about["features_of"][number],
                architecture=_found_code(network.architecture, root, "network"),
            )
        places = [(file, row) for file, row in normal]
        return cls(
            spec, detector, calibration, about["tpr"], tuple(networks), about["precision"], places
        )


def check_destination(folder: str | Path, overwrite: bool) -> Path:
    """The folder's full path, if saving a detector there would destroy nothing unasked."""
    if "://" in str(folder):
        raise UserError("A detector is saved to a local folder. Copy it elsewhere from there.")
    folder = Path(folder).expanduser().resolve()
    if any(each.is_file() for each in (folder, *folder.parents)):
        raise UserError(f"{folder} is a file, or inside one. Name a new folder.")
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
