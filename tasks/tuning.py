"""A search: its trials, run by Ray Tune, each followed into an MLflow child run."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mood.infra.cluster import remote
from mood.infra.cluster.hardware import autoscaler_wait
from mood.infra.tracking.mlflow_runs import Run, tracked
from mood.infra.workspace.locations import run_folder
from mood.infra.workspace.terminal import notify, progress
from mood.tasks.results import publish
from mood.tasks.step import step, step_once
from mood.tasks.training import Stage, jobs_at_once
from ood_models.plans.tune import TunePlan, config_file
from ood_models.reports import tune as reports
from ood_models.reports.records import Results, Summary


@step_once
def search(plan: TunePlan, parent: Run) -> Results:
    """Run the trials. Each one's row has its settings, its epochs and its validation AUROC."""
    count, runs, logged = plan.settings.trials, dict[str, Run](), dict[str, int]()
    job = Stage(plan.recipe, plan.network, plan.images, plan.settings.seed[0]).job(plan)
    at_once = jobs_at_once(plan, count, {plan.settings.recipe: plan.recipe})
    request = job, plan.ranges, plan.validation, count, at_once, autoscaler_wait()

    def follow(rows: list[dict[str, Any]] | None) -> None:
        for row in rows or ():
            if (name := f"trial {row['trial']}") not in runs:
                runs[name], logged[name] = stack.enter_context(tracked(name, parent)), 0
                runs[name].log(plan.recipe.values() | row["settings"])
            points = row.pop("points")[logged[name] :]
            logged[name] += len(points)
            if points:
                runs[name].log_curves(points)
            for point in (point for point in points if "auroc" in point):
                notify(f"Trial {row['trial']}, epoch {point['epoch']}: AUROC {point['auroc']:.2%}")

    with (
        ExitStack() as stack,
        progress(f"Searching {count} trials against {plan.facts['against']}", None),
    ):
        follow(rows := remote.call("mood.infra.cluster.ray_tune:search", request, follow))
        for row in rows:
            run, stopped = runs[f"trial {row['trial']}"], row["epochs"] < plan.recipe.epochs
            run.log(tags={"outcome": row["error"] or ("stopped early" if stopped else "finished")})
            if row["error"]:
                run.fail(row["error"])
    return Results(reports.summarise(rows, plan.recipe.epochs), [])


@step
def report_search(plan: TunePlan, found: Results, run: Run) -> Summary:
    """Publish the trials, and write the best settings as a config file."""
    best, out = found.summary["best"], plan.settings.out
    config = config_file(plan.settings, best["settings"]).encode()
    output = out or run_folder(run.run_id).location("best.toml")
    summary = found.summary | {"output": output, "notes": plan.notes + found.summary["notes"]}
    summary = publish(
        plan, run, summary, reports.tables, {"auroc": best["auroc"]}, {"best.toml": config}
    )
    if out:
        Path(out).expanduser().write_bytes(config)
    return summary
