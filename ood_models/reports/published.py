"""Published AUROC (%), shown beside ours only where the task is the same."""

from typing import Any

from ood_models.data.sources.catalog import IMAGENET30
from ood_models.data.sources.known_datasets import CIFAR10
from ood_models.reports.tables import Table, percent

SIZES = {"cifar": (50_000, 10_000), "imagenet30": (39_000, 3_000), "imagenet": (1_281_167, 50_000)}
"""The train and test image counts of each whole dataset."""
MOOD, GENERAL_AD = "BEiT-L", "DINOv2-L, 518 px, trained per class"
TITLE, LABELS = "Beside published results", ("Method", "Network", "Train / test images")

# MOOD's Table A4: a row for each superclass in alphabetical order, then the means as printed.
_A4 = """
    oc-svm dagmm dsebm adgan geom rot rot-trans goad csi mood
    68.4 43.4 64.0 63.1 74.7 78.6 79.6 73.9 86.3 99.5
    63.6 49.5 47.9 64.9 68.5 73.4 73.3 69.2 84.8 94.7
    52.0 66.1 53.7 41.3 74.0 70.1 71.3 67.6 88.9 97.7
    64.7 52.6 48.4 50.0 81.0 68.6 73.9 71.8 85.7 89.5
    58.2 56.9 59.7 40.6 78.4 78.7 79.7 72.7 93.7 96.9
    54.9 52.4 46.6 42.8 59.1 69.7 72.6 67.0 81.9 97.1
    57.2 55.0 51.7 51.1 81.8 78.8 85.1 80.0 91.8 87.3
    62.9 52.8 54.8 55.4 65.0 62.5 66.8 59.1 83.9 97.2
    65.6 53.2 66.7 59.2 85.5 84.2 86.0 79.5 91.6 97.2
    74.1 42.5 71.2 62.7 90.6 86.3 87.3 83.7 95.0 89.8
    84.1 52.7 78.3 79.8 87.6 87.1 88.6 84.0 94.0 85.1
    58.0 46.4 62.7 53.7 83.9 76.2 77.1 68.7 90.1 96.9
    68.5 42.7 66.8 58.9 83.2 83.3 84.6 75.1 90.3 95.4
    64.6 45.4 52.6 57.4 58.0 60.7 62.1 56.6 81.5 97.3
    51.2 57.2 44.0 39.4 92.1 87.1 88.0 83.8 94.4 93.7
    62.8 48.8 56.8 55.6 68.3 69.0 71.9 66.9 85.6 96.7
    66.6 54.4 63.1 63.3 73.5 71.7 75.6 67.5 83.0 93.1
    73.7 36.4 73.0 66.7 93.8 92.2 93.5 91.6 97.5 95.2
    52.8 52.4 57.7 44.3 90.7 90.4 91.5 88.0 95.9 98.7
    58.4 50.3 55.5 53.0 85.0 86.5 88.1 82.6 95.2 97.9
    63.1 50.6 58.8 55.2 78.7 77.7 79.8 74.5 89.6 94.8
"""
TABLE_A4 = {
    method: list(map(float, column))
    for method, *column in zip(*map(str.split, _A4.strip().splitlines()), strict=True)
}
CIFAR10_MEANS = {"mood": 97.9, "csi": 94.3, "rot-trans": 90.0}  # The last two: CSI's repository.
ONE_CLASS = {
    "cifar10": [("GeneralAD", GENERAL_AD, 99.3), ("MOOD", MOOD, CIFAR10_MEANS["mood"])],
    "cifar100 standard": [("GeneralAD", GENERAL_AD, 98.4)],
    "cifar100 csi": [
        ("MOOD", MOOD, TABLE_A4["mood"][-1]),
        *((name, "MOOD's Table A4", TABLE_A4[name][-1]) for name in [*TABLE_A4][-2::-1]),
    ],
    "imagenet30": [("MOOD", MOOD, 92.0)],
}

# The DML supplement's Tables 5, 3 and 4, without ReAct, whose rows there come from a bug.
_CIFAR_OOD = "tiny-imagenet textures svhn lsun-c lsun-r isun places365"
MULTI_CLASS = {
    "cifar10": ("WRN-40-2", f"""cifar100 {_CIFAR_OOD}
        MOOD       99.4  -     -     -     -     -     -     -
        DML+       91.36 97.34 97.05 99.38 99.72 98.58 98.40 94.87
        MNC        91.14 96.31 95.77 98.60 99.56 97.90 97.32 94.40
        MCF        81.36 94.50 97.04 99.27 99.07 98.32 98.09 91.74
        LogitNorm  50.13 97.25 94.28 98.47 99.42 97.87 97.73 93.66
        DML        87.91 89.33 87.54 92.00 96.49 93.97 92.42 90.88
        MaxLogit   84.70 86.42 82.48 91.02 97.80 92.70 90.53 88.18
        ViM        80.13 88.34 94.59 97.77 95.03 98.12 97.84 86.52
        GradNorm   43.16 53.90 49.18 52.00 93.81 63.37 58.87 54.21
        Energy     84.82 86.64 82.31 91.02 97.92 92.79 90.60 88.22
        ODIN       -     -     76.35 82.98 97.14 93.52 92.03 81.25
        MSP        87.32 87.88 87.14 90.85 95.34 91.58 89.82 88.10"""),
    "cifar100": ("WRN-40-2", f"""cifar10 {_CIFAR_OOD}
        MOOD        98.3  -     -     -     -     -     -     -
        DML+        76.69 88.30 88.56 96.51 97.84 91.85 91.50 83.31
        MNC         73.20 84.68 85.52 94.92 97.53 88.98 88.69 83.41
        MCF         74.56 94.79 91.74 95.60 92.30 95.78 94.58 75.40
        LogitNorm   -     -     78.65 92.48 97.56 84.77 83.79 77.14
        DML         77.76 81.03 79.57 83.85 87.57 82.88 82.25 77.91
        MaxLogit    76.88 76.00 76.55 83.67 92.86 79.08 78.05 75.52
        ViM         68.76 85.92 91.25 86.38 79.08 85.02 84.21 70.19
        GradNorm    52.91 43.66 55.76 54.65 90.72 34.18 32.47 49.29
        Mahalanobis 64.60 82.92 91.13 81.33 58.44 84.45 83.95 68.54
        Energy      77.29 79.05 75.80 83.92 93.53 79.05 78.48 75.71
        ODIN        -     -     75.60 79.60 93.01 83.51 81.01 75.55
        MSP         75.90 72.73 74.24 77.17 84.26 73.37 73.04 75.20"""),
    "imagenet": ("ResNet-50", """inaturalist sun places textures
        DML+        97.50 94.01 91.42 89.70
        MNC         97.88 94.49 91.82 85.21
        MCF         93.77 89.50 86.78 94.35
        KNN+SupCon  94.72 88.40 84.62 94.45
        DML         91.61 86.14 84.68 86.72
        MaxLogit    91.05 84.96 83.69 86.71
        KNN         86.20 80.10 74.87 97.18
        ViM         88.40 72.65 71.47 97.52
        GradNorm    91.79 88.87 86.28 83.66
        Mahalanobis 53.46 37.40 38.30 88.47
        GODIN       85.40 85.60 83.81 73.27
        Energy      91.02 85.58 83.98 87.68
        MSP         87.36 79.92 79.82 80.75"""),
}  # fmt: skip
# CIFAR-10 against CIFAR-100, from CSI's repository and of SSD's released model.
COMPARATORS_ON_CIFAR10 = {
    "csi-labelled": ("ResNet-18", 92.3),
    "ssd": ("ResNet-50", 90.6),
    "csi": ("ResNet-18", 89.3),
    "rot-trans": ("As CSI's authors ran it", 82.5),
}


def of_methods(summary: dict[str, Any]) -> dict[str, dict[str | None, float]]:
    """For a sweep's task, each method's published AUROC by normal class.

    The mean is under None, and only if the sweep has every class.
    """
    first = summary["classes"][0]
    names = sorted([first["name"], *first["auroc_against"]])
    whole = len(summary["classes"]) == len(names)
    if len(names) == 20 and summary["provenance"].get("superclasses") == "csi":
        keys = [*names, *[None] * whole]
        return {name: dict(zip(keys, a, strict=False)) for name, a in TABLE_A4.items()}
    return (
        {k: {None: a} for k, a in CIFAR10_MEANS.items()} if whole and set(names) == CIFAR10 else {}
    )


def _image_counts(summary: dict[str, Any], task: str) -> tuple[str, str]:
    """The "train / test" image counts of this run, marked if a subset, and of published runs."""
    facts, whole = summary["provenance"], SIZES.get(task, SIZES["cifar"])
    ours = facts["train_images"], facts["test_images"]
    # A tenth of the training images may be held out for calibration.
    subset = " (subset)" if ours[0] < 0.89 * whole[0] or ours[1] < whole[1] else ""
    return "{:,} / {:,}".format(*ours) + subset, "{:,} / {:,}".format(*whole)


def beside_sweep(summary: dict[str, Any]) -> list[Table]:
    """A table of a sweep's mean AUROC beside published one-class results; [] if there are none."""
    names, facts = {row["name"] for row in summary["classes"]}, summary["provenance"]
    if names == CIFAR10:
        task = "cifar10"
    elif len(names) == 20 and facts.get("superclasses"):
        task = f"cifar100 {facts['superclasses']}"
    elif names in (set(IMAGENET30), set(IMAGENET30.values())):
        task = "imagenet30"
    else:
        return []
    ours, whole = _image_counts(summary, task)
    rows = [
        [f"This run: {d['detector']}", d["network"], ours, percent(d["mean"], "auroc")]
        for d in summary["detectors"]
    ]
    rows += [[name, backbone, whole, f"{auroc:.1f}"] for name, backbone, auroc in ONE_CLASS[task]]
    return [Table(TITLE, [*LABELS, "AUROC"], rows, labels=len(LABELS))]


def beside_benchmark(summary: dict[str, Any]) -> list[Table]:
    """Each network's first detector's AUROC beside published results; [] if none are comparable."""
    if (task := summary["provenance"]["known_as"]) not in MULTI_CLASS:
        return []
    network, text = MULTI_CLASS[task]
    header, *lines = (line.split() for line in text.splitlines())
    if not (shared := [name for name in header if name in summary["distance"]]):
        return []
    ours, whole = _image_counts(summary, task)
    rows = []
    for arm, cost in summary["training"].items():
        first = [row for row in summary["results"] if row["network"] == arm][
            : len(summary["distance"])
        ]
        cells = {row["ood"]: percent(row, "auroc") for row in first}
        method = f"This run: {first[0]['detector']}"
        rows.append([method, cost["network"], ours, *(cells[ood] for ood in shared)])
    for name, (backbone, auroc) in COMPARATORS_ON_CIFAR10.items():
        if name in summary["training"] and (task, shared[0]) == ("cifar10", "cifar100"):
            rows.append([name, backbone, whole, f"{auroc}", *"-" * len(shared[1:])])
    for name, *values in lines:
        if set(chosen := [values[header.index(ood)] for ood in shared]) != {"-"}:
            rows.append([name, MOOD if name == "MOOD" else network, whole, *chosen])
    counts = ", ".join(summary["provenance"]["ood_images"])
    note = f"AUROC, as the methods' authors give it. Our OOD images: {counts}."
    return [Table(TITLE, [*LABELS, *shared], rows, labels=len(LABELS), note=note)]
