"""Detectors by name. A new one is a file in this folder and a line in DETECTORS."""

from ood_models.detectors import (
    contrastive,
    decoupled,
    generative,
    logits,
    mahalanobis,
    shaping,
    transformations,
)
from ood_models.detectors.base import Detector
from ood_models.detectors.godin import GODIN
from ood_models.detectors.joined import RelativeKNN, RelativeLocal, RelativeTight
from ood_models.detectors.knn import KNN
from ood_models.detectors.known_bad import with_any_known_bad
from ood_models.detectors.local import LocalMahalanobis
from ood_models.detectors.one_class_svm import OneClassSVM
from ood_models.detectors.vim import ViM
from ood_models.errors import UserError
from ood_models.settings.specs import build
from ood_models.storage.artifact import Artifact

DETECTORS: dict[str, type[Detector]] = {
    "mahalanobis": mahalanobis.Mahalanobis,
    "local-mahalanobis": LocalMahalanobis,
    "class-mahalanobis": mahalanobis.ClassMahalanobis,
    "relative-mahalanobis": mahalanobis.RelativeMahalanobis,
    "knn": KNN,
    "relative-knn": RelativeKNN,
    "relative-local": RelativeLocal,
    "relative-tight": RelativeTight,
    "msp": logits.MSP,
    "odin": logits.ODIN,
    "energy": logits.Energy,
    "max-logit": logits.MaxLogit,
    "max-avg-logit": logits.MaxAvgLogit,
    "grad-norm": logits.GradNorm,
    "react": shaping.ReAct,
    "ash": shaping.ASH,
    "scale": shaping.SCALE,
    "vim": ViM,
    "max-cosine": decoupled.MaxCosine,
    "max-norm": decoupled.MaxNorm,
    "dml": decoupled.DML,
    "mcf": decoupled.MCF,
    "mnc": decoupled.MNC,
    "dml-plus": decoupled.DMLPlus,
    "oc-svm": OneClassSVM,
    "dagmm": generative.DAGMM,
    "dsebm": generative.DSEBM,
    "adgan": generative.ADGAN,
    "geom": transformations.Geom,
    "rot": transformations.Rot,
    "rot-trans": transformations.RotTrans,
    "rot-labelled": transformations.RotLabelled,
    "goad": transformations.GOAD,
    "csi": contrastive.CSI,
    "csi-labelled": contrastive.CSILabelled,
    "ssd": contrastive.SSD,
    "ssd-plus": contrastive.SSDPlus,
    "knn-plus": contrastive.KNNPlus,
    "godin": GODIN,
}


def make_detector(spec: str) -> Detector:
    """An unfitted detector from `name` or `file.py:Class`, then any `:option=value,…`."""
    return build(spec, DETECTORS, Detector)  # type: ignore[type-abstract]


def load_detector(spec: str, artifact: Artifact) -> Detector:
    """The fitted detector of this kind that is stored in `artifact`."""
    return with_any_known_bad(make_detector(spec).load(artifact))


def check_needs(spec: str, head: bool = False, second: bool = False) -> Detector:
    """Make the detector, or refuse it if it needs a `head` or `second` network that is missing."""
    detector = make_detector(spec)
    if "second" in detector.needs and not second:
        raise UserError(f"{spec} needs two networks. Use --method dml-plus.")
    if "head" in detector.needs and not head:
        raise UserError(
            f"{spec} needs a classifier of these classes, and this job has none. Let "
            "`mood benchmark` train one, or pass yours with --checkpoint and --arch."
        )
    return detector
