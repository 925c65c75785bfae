"""Every setting, declared once. Flags, flow parameters and config keys are made from these.

Nothing heavy is imported here, so that `mood --help` stays quick.
"""

from ood_models.settings.base import (
    DEFAULT_BACKBONE,
    ClassifierSettings,
    NetworkSettings,
    Options,
    Settings,
    check_tpr,
    flag,
)
from ood_models.settings.experiments import (
    BenchmarkSettings,
    MethodSettings,
    StartSettings,
    SweepSettings,
    TrainingSettings,
    TrainSettings,
    TuneSettings,
)
from ood_models.settings.serving import (
    AuditSettings,
    EmbedSettings,
    EvaluateSettings,
    FitSettings,
    SavingSettings,
    ScoreSettings,
    UpdateSettings,
)
