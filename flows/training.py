"""Training stages: the flow behind `mood train`, and the subflow that runs one stage.

download → plan → [tokenizer →] stage → [extract →] report
"""

from mood.flows.entry import entry_flow
from mood.infra.tracking.mlflow_runs import Run, tracked
from mood.tasks.data import download, plan_job
from mood.tasks.features import extract
from mood.tasks.results import report_training
from mood.tasks.runs import main_run
from mood.tasks.step import subflow
from mood.tasks.training import Stage, train_network
from ood_models.features.references import ImageLists
from ood_models.networks.network import Network
from ood_models.plans.benchmark import BenchmarkPlan
from ood_models.plans.train import TrainPlan
from ood_models.reports.records import Summary
from ood_models.settings import TrainSettings
from ood_models.storage.artifact import Artifact


@entry_flow(TrainSettings)
def train(settings: TrainSettings) -> Summary:
    """Run one training stage on Ray Train."""
    plan: TrainPlan = plan_job(settings, download(settings))
    *_, (name, recipe) = plan.stages.items()
    with main_run(plan, "train", **recipe.values()) as run:
        trained = run_stages(
            plan, plan.network, plan.images, settings.seed[0], run, plan.tokenizer
        )[name]
        features = extract(plan, plan.images, [trained]) if recipe.objective.supervised else None
        return report_training(plan, trained, features, run)


def run_stages(
    plan: TrainPlan | BenchmarkPlan,
    start: Network | Artifact,
    images: ImageLists,
    seed: int,
    run: Run,
    tokenizer: Artifact | None = None,
) -> dict[str, Artifact]:
    """Each stage's result. It starts from the last network, with the tokenizer if it needs one."""
    trained = {}
    for name, recipe in plan.stages.items():
        stage = Stage(
            recipe, start, images, seed, tokenizer if recipe.objective.needs_tokenizer else None
        )
        trained[name] = training(name, plan, stage, run, 1)
        if recipe.objective.stored_in == "networks":
            start = trained[name]
        else:
            tokenizer = trained[name]
    return trained


@subflow("train")
def training(
    title: str, plan: TrainPlan | BenchmarkPlan, stage: Stage, parent: Run, at_once: int
) -> Artifact:
    """Train one network, as an MLflow child run with its curves."""
    with tracked(f"train {title}", parent) as run:
        run.log(stage.recipe.values() | {"seed": stage.seed, "workers": plan.workers})
        return train_network(title, plan, stage, run, at_once)
