"""A run's results: their summary, their folder in the store, and copies in MLflow and Prefect."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from prefect.artifacts import create_markdown_artifact

from mood.infra.tracking.mlflow_runs import DESCRIPTION, Run, prefect_link
from mood.infra.workspace.locations import run_folder
from mood.tasks.runs import provenance
from mood.tasks.step import step
from ood_models.errors import PartialFailure, unreadable_note
from ood_models.evaluation.classes import diagnose_trained
from ood_models.features.references import FeatureSet, FeatureSets
from ood_models.plans.base import Plan
from ood_models.plans.benchmark import BenchmarkPlan
from ood_models.plans.sweep import SweepPlan
from ood_models.plans.train import TrainPlan
from ood_models.reports import benchmark, compare, sweep, training
from ood_models.reports.records import ClassScores, Results, Summary, by_class, split_failures
from ood_models.reports.tables import Table, markdown
from ood_models.serving.export import FITTED, record
from ood_models.storage.artifact import Artifact, json_bytes, parquet_bytes

SCORES = "scores.parquet"


def about(plan: Plan, run: Run, sets: Iterable[FeatureSet]) -> Summary:
    """The part of a summary that a report page needs: notes, unreadable images and provenance."""
    unreadable = {name: why for each in sets for name, why in each.load().unreadable.items()}
    return {
        "dataset": plan.dataset,
        "mlflow_run_id": run.run_id,
        "report": run_folder(run.run_id).location("report.html"),
        "unreadable": unreadable,
        "notes": plan.notes + unreadable_note(unreadable),
        "provenance": provenance(plan),
    }


def publish(
    plan: Plan,
    run: Run,
    summary: Summary,
    tables: Callable[[Summary], list[Table]],
    metrics: Mapping[str, float] | None,
    files: Mapping[str, bytes],
    bulk: Mapping[str, bytes] | None = None,
) -> Summary:
    """Write the run's folder, then copy all but the `bulk` files to MLflow and Prefect.

    The folder comes first, so that a tracking failure cannot cost the results.
    """
    folder = run_folder(run.run_id)
    summary = summary | {"mlflow_run_id": run.run_id, "provenance": provenance(plan)}
    summary |= {"scores": folder.location(SCORES)} if bulk else {}
    files = {**files, "summary.json": json_bytes(summary)}
    folder.write(files | dict(bulk or {}))
    notes = {"notes": " ".join(summary["notes"])} if summary["notes"] else {}
    page = [f"[Report]({run.url('report.html')})"] if "report.html" in files else []
    page.append(f"[Compare with other runs]({run.comparison_url()})")
    tags = {"results": folder.location(), DESCRIPTION: _text(summary, [], [*page, prefect_link()])}
    run.log(metrics=metrics, tags=tags | notes)
    run.log_files(files)
    text = _text(summary, tables(summary), [*page, f"[MLflow run]({run.url()})"])
    create_markdown_artifact(text, description="Results")
    return summary


def _text(summary: Summary, tables: list[Table], links: list[str]) -> str:
    """In Markdown: the links, the answer and what to do next, the notes and the tables."""
    lines = [summary[key] for key in ("answer", "headline", "next_step") if key in summary]
    return " · ".join(links) + "\n\n" + markdown(tables, lines[0], [*lines[1:], *summary["notes"]])


@step
def aggregate(
    plan: SweepPlan | BenchmarkPlan,
    outcomes: Sequence[tuple[str, ClassScores | BaseException]],
    run: Run,
    extracted: int = 0,
) -> Results:
    """Summarise each named class's or arm's scores over the seeds, and note any that failed."""
    scores, failed = split_failures(outcomes)
    if not scores:
        first = outcomes[0][1]
        is_alone = isinstance(plan, BenchmarkPlan) and isinstance(first, Exception)
        raise first if is_alone else PartialFailure(failed, None, plan.part)  # type: ignore[misc]
    summary = about(plan, run, {each for result in scores for each in result.first.fitting.sets})
    summary["notes"] += [f"{plan.part} {name} failed and is left out." for name in failed]
    summary |= {"failed": failed, "extracted": extracted + sum(each.extracted for each in scores)}
    if isinstance(plan, SweepPlan):
        scores = by_class(scores)
        return Results(sweep.summarise(summary, scores, plan.methods), scores)
    return Results(benchmark.summarise(summary | {"distance": plan.distance}, scores), scores)  # type: ignore[arg-type]


@step
def report(plan: SweepPlan | BenchmarkPlan, results: Results, run: Run) -> Summary:
    """Publish a sweep's or a benchmark's page, tables and scores."""
    reports, summary, scores = (
        sweep if isinstance(plan, SweepPlan) else benchmark,
        results.summary,
        results.scores,
    )
    fitted = [{"name": r.name} | record(s.fitting) for r in scores for s in r.by_detector.values()]
    bulk = {
        SCORES: parquet_bytes(reports.score_tables(scores)),
        FITTED: json_bytes(fitted),
        compare.REPLICATES: compare.replicates(scores),
    }
    # A mean over less than was asked for must not pass for the run's result.
    metrics = None if summary["failed"] else reports.metrics(summary)
    return publish(
        plan, run, summary, reports.tables, metrics, reports.files(summary, scores), bulk
    )


def unless_failed(plan: SweepPlan | BenchmarkPlan, summary: Summary) -> Summary:
    """The summary, or a `PartialFailure` that holds it if any part of the run failed."""
    if summary["failed"]:
        raise PartialFailure(summary["failed"], summary, plan.part)
    return summary


@step
def report_training(
    plan: TrainPlan, trained: Artifact, features: FeatureSets | None, run: Run
) -> Summary:
    """Publish a stage's last figures and, given a classifier's `features`, its diagnostics."""
    summary = training.summarise([*plan.stages][-1], plan.dataset, trained)
    summary["notes"] = plan.notes + unreadable_note(summary["unreadable"])
    summary |= {"diagnostics": diagnose_trained(features)} if features else {}
    metrics = summary["metrics"] | summary.get("diagnostics", {}) | {"step": summary["steps"]}
    return publish(plan, run, summary, training.tables, metrics, {})
