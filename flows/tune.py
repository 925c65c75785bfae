"""The search for a recipe's best settings.

download → plan → search → report
"""

from mood.flows.entry import entry_flow
from mood.tasks.data import download, plan_job
from mood.tasks.runs import main_run
from mood.tasks.tuning import report_search, search
from ood_models.plans.tune import TunePlan
from ood_models.reports.records import Summary
from ood_models.settings import TuneSettings


@entry_flow(TuneSettings)
def tune(settings: TuneSettings) -> Summary:
    """Search a recipe's settings with Ray Tune, on validation data."""
    plan: TunePlan = plan_job(settings, download(settings))
    with main_run(plan, "tune") as run:
        return report_search(plan, search(plan, run), run)
