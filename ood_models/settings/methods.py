"""Methods, as data: the networks to train, and the detectors to read them with."""

from dataclasses import dataclass

from ood_models.settings.comparators import COMPARATORS


@dataclass(frozen=True)
class Arm:
    """One network, or a pair, and its detectors: a block of rows in the result table."""

    name: str
    recipes: tuple[str, ...]  # one network each; none to take the network as it is
    detectors: tuple[str, ...] = ()  # none for `feature_detectors`, which depend on the data
    after: str | None = None  # The stage whose network it takes, if not the last.
    method: str = ""  # In a plan, the method that it belongs to.


@dataclass(frozen=True)
class Method:
    """What `--method` names: a description, and the arms to run."""

    about: str
    arms: tuple[Arm, ...]


ONE_CLASS_DETECTOR = "local-mahalanobis"
FEATURE_DETECTORS = (
    "relative-local",
    "relative-knn",
    ONE_CLASS_DETECTOR,
    "relative-mahalanobis",
    "knn",
    "class-mahalanobis",
    "mahalanobis",
)
FEWEST_RELATIVE_CLASSES = 3
BASELINES = (
    *("max-cosine", "max-norm", "max-logit", "msp", "odin", "energy", "react", "ash", "scale"),
    *("grad-norm", "vim", "class-mahalanobis", "knn"),
)
_TABLE_6 = ("dml", "max-cosine", "max-norm", "max-logit", "msp", "energy", "react", "grad-norm")

METHODS = {
    "mood": Method(
        "Fine-tune a masked-image model, then measure distances between its features.",
        (Arm("finetune", ("finetune",)),),
    ),
    "dml": Method(
        "One plain classifier, read by DML and by the baselines.",
        (Arm("cross-entropy", ("cross-entropy",), ("dml", *BASELINES)),),
    ),
    "dml-plus": Method(
        "Two cosine classifiers, MCF and MNC, and the sum of their scores.",
        (Arm("mcf + mnc", ("mcf", "mnc"), ("dml-plus", "mcf", "mnc")),),
    ),
    "ensemble": Method(
        "Two plain classifiers with different seeds: what DML+ owes to having two networks.",
        (Arm("ensemble", ("cross-entropy", "cross-entropy:replica=1"), ("max-avg-logit",)),),
    ),
    "logit-norm": Method(
        "The LogitNorm baseline: a classifier trained with that loss, read by MSP.",
        (Arm("logit-norm", ("logit-norm",), ("msp",)),),
    ),
    "loss-study": Method(
        "Three losses by two heads by the detectors (the DML supplement's Table 6).",
        tuple(
            Arm(
                f"{loss}, {head}",
                (recipe if head == usual else f"{recipe}:head={head}",),
                (*_TABLE_6, "class-mahalanobis"),
            )
            for head in ("linear", "cosine")
            for loss, recipe, usual in (
                ("cross-entropy", "cross-entropy", "linear"),
                ("focal", "mcf", "cosine"),
                ("center", "mnc", "cosine"),
            )
        ),
    ),
    "collapse-study": Method(
        "AUROC against WFC and CFC as γ and ω vary (its Figure 1).",
        tuple(
            Arm(recipe, (recipe,), ("max-cosine", "max-norm"))
            for recipe in (
                "cross-entropy:head=cosine",
                *(f"mcf:gamma={gamma}" for gamma in (1, 2, 3)),
                *(f"mnc:omega={omega}" for omega in (0.0005, 0.0015, 0.003, 0.005, 0.01)),
            )
        ),
    ),
    **{name: Method(c.about, (Arm(name, (name,), (name,)),)) for name, c in COMPARATORS.items()},
}


def feature_detectors(classes: int, trained: bool = False) -> tuple[str, ...]:
    """The distance detectors for so many classes, with the default first.

    `trained` says whether the network has learned those classes.
    """
    if classes < 2:
        return ONE_CLASS_DETECTOR, "knn", "mahalanobis"
    relative = "relative-tight" if trained else FEATURE_DETECTORS[0]
    first = relative if classes >= FEWEST_RELATIVE_CLASSES else ONE_CLASS_DETECTOR
    return tuple(dict.fromkeys((first, *FEATURE_DETECTORS)))
