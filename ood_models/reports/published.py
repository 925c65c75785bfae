"""Published AUROC (%), shown beside ours only where the task is the same."""

from typing import Any

from ood_models.data.sources.catalog import IMAGENET30
from ood_models.data.sources.known_datasets import CIFAR10
from ood_models.reports.tables import Table, percent

SIZES = {"cifar": (50_000, 10_000), "imagenet30": (39_000, 3_000), "imagenet": (1_281_167, 50_000)}
"""The train and test image counts of each whole dataset."""
MOOD, GENERAL_AD = "BEiT-L", "DINOv2-L, 518 px, trained per class"
TITLE, LABELS = "Beside published results", ("Method", "Network", "Train / test images")

_MOOD_TABLE_A4 = {
    "CSI": 89.6, "Rot+Trans": 79.8, "Geom": 78.7, "Rot": 77.7, "GOAD": 74.5,
    "OC-SVM": 63.1, "DSEBM": 58.8, "ADGAN": 55.2, "DAGMM": 50.6,
}  # fmt: skip
ONE_CLASS = {
    "cifar10": [("GeneralAD", GENERAL_AD, 99.3), ("MOOD", MOOD, 97.9)],
    "cifar100 standard": [("GeneralAD", GENERAL_AD, 98.4)],
    "cifar100 csi": [
        ("MOOD", MOOD, 94.8),
        *((name, "MOOD's Table A4", a) for name, a in _MOOD_TABLE_A4.items()),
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
    network = f"{facts['backbone']}, {facts['image_size']} px"
    rows = [
        [f"This run: {d['detector']}", network, ours, percent(d["mean"], "auroc")]
        for d in summary["detectors"]
    ]
    rows += [[name, backbone, whole, f"{auroc:.1f}"] for name, backbone, auroc in ONE_CLASS[task]]
    return [Table(TITLE, [*LABELS, "AUROC"], rows, labels=len(LABELS))]


def beside_benchmark(summary: dict[str, Any]) -> list[Table]:
    """A table of the first detector's AUROC beside published results; [] if none are comparable."""
    if (task := summary["provenance"]["known_as"]) not in MULTI_CLASS:
        return []
    network, text = MULTI_CLASS[task]
    header, *lines = (line.split() for line in text.splitlines())
    if not (shared := [name for name in header if name in summary["distance"]]):
        return []
    ours, whole = _image_counts(summary, task)
    first = summary["results"][: len(summary["distance"])]
    cells = {row["ood"]: percent(row, "auroc") for row in first}
    method, backbone = f"This run: {first[0]['detector']}", summary["provenance"]["backbone"]
    rows = [[method, backbone, ours, *(cells[ood] for ood in shared)]]
    for name, *values in lines:
        if set(chosen := [values[header.index(ood)] for ood in shared]) != {"-"}:
            rows.append([name, MOOD if name == "MOOD" else network, whole, *chosen])
    counts = ", ".join(summary["provenance"]["ood_images"])
    note = f"AUROC, from the MOOD and DML papers. Our OOD images: {counts}."
    return [Table(TITLE, [*LABELS, *shared], rows, labels=len(LABELS), note=note)]
