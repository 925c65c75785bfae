"""The flows that users start. They are named, not imported, since each takes seconds to load."""

from typing import NamedTuple

from ood_models import settings
from ood_models.settings.recipes import STAGES


class Entry(NamedTuple):
    """A flow's settings and function, and what its command's --help says."""

    settings: type[settings.Options]
    function: str
    about: str
    common: str  # the flags that come first
    example: str
    reports: str = ""  # the module of `ood_models.reports` with its tables, if not its own name


FLOWS = {
    "fit": Entry(
        settings.FitSettings,
        "mood.flows.fit:fit",
        "Make a calibrated detector from your own images.",
        "out ood bad tpr preset overwrite register detector",
        "photos/normal --out detector --ood photos/defects",
    ),
    "score": Entry(
        settings.ScoreSettings,
        "mood.flows.fit:score",
        "Score images with a saved detector. No service is started.",
        "out maps gallery tpr fail_above fail_on_drift",
        "detector photos/new --out scores.csv --gallery unusual.html",
    ),
    "evaluate": Entry(
        settings.EvaluateSettings,
        "mood.flows.fit:evaluate",
        "Measure saved detectors on your labelled images, and show their mistakes.",
        "normal ood labelled",
        "detector --normal photos/good --ood photos/defects",
    ),
    "update": Entry(
        settings.UpdateSettings,
        "mood.flows.fit:update",
        "Add normal images to a saved detector or take some out, without the original images.",
        "add remove out label register overwrite",
        "detector --add photos/false-alarms --out detector-2",
        "info",
    ),
    "audit": Entry(
        settings.AuditSettings,
        "mood.flows.survey:audit",
        "Find a dataset's outliers, near-duplicates, likely wrong labels and leaks.",
        "out preset",
        "photos --out findings.csv",
    ),
    "embed": Entry(
        settings.EmbedSettings,
        "mood.flows.survey:embed",
        "Write each image's embedding and path as Parquet.",
        "out preset",
        "photos --out embeddings.parquet",
    ),
    "sweep": Entry(
        settings.SweepSettings,
        "mood.flows.sweep:one_class_sweep",
        "Treat each class in turn as normal, and measure how well the others are rejected.",
        "preset method detector classes finetune",
        "cifar10 --preset fast --detector local-mahalanobis knn",
    ),
    "benchmark": Entry(
        settings.BenchmarkSettings,
        "mood.flows.benchmark:benchmark",
        "Treat a whole dataset as normal, and measure how well other datasets are rejected.",
        "ood preset method detector finetune",
        "cifar10 --ood cifar100 svhn --no-finetune",
    ),
    "train": Entry(
        settings.TrainSettings,
        "mood.flows.training:train",
        "Run one training stage on Ray Train.",
        "preset epochs workers classes",
        "finetune cifar10 --preset fast --epochs 1",
        "training",
    ),
    "tune": Entry(
        settings.TuneSettings,
        "mood.flows.tune:tune",
        "Search a recipe's settings with Ray Tune, on validation data.",
        "trials out against detector preset",
        "mcf cifar10 --preset fast --out best.toml",
    ),
}
SECTIONS = {
    "Data": "train_per_class test_per_class classes superclasses imagenet pixel_range normal",
    "Threshold": "tpr trim seed calibration",
    "Network": "backbone checkpoint arch image_size crop interpolation device precision",
    "Local defects": "patches patch_side patch_reduction patch_weight align",
    "Your own classifier": "mean std class_order",
    "Training": "stages pretrain_data each_stage tokenizer workers schedule save_every epochs lr "
    "batch_size accumulate weight_decay layer_decay drop_path label_smoothing augment gamma omega",
}
"""The groups in which help and forms list the settings that are not common."""
DEPLOYMENTS = {
    **{
        name.replace("sweep", "one-class-sweep"): (each.function, {})
        for name, each in FLOWS.items()
    },
    **{name: (FLOWS["train"].function, {"recipe": name}) for name in (*STAGES, "finetune")},
}
"""For each deployment, its function and its own parameters."""
