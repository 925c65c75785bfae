"""A whole dataset's features, as a table or searched for problems.

download → plan → extract → write or audit
"""

from mood.flows.entry import entry_flow
from mood.tasks.data import download, plan_job
from mood.tasks.features import extract
from mood.tasks.runs import main_run
from mood.tasks.survey import audit_images, write_embeddings
from ood_models.plans.survey import SurveyPlan
from ood_models.reports.records import Summary
from ood_models.settings import AuditSettings, EmbedSettings


@entry_flow(EmbedSettings)
def embed(settings: EmbedSettings) -> Summary:
    """Write a dataset's embeddings as Parquet."""
    plan: SurveyPlan = plan_job(settings, download(settings))
    with main_run(plan, "embed") as run:
        return write_embeddings(plan, extract(plan, plan.images, [plan.network]), run)


@entry_flow(AuditSettings)
def audit(settings: AuditSettings) -> Summary:
    """Find a dataset's outliers, near-duplicates, likely wrong labels and leaks."""
    plan: SurveyPlan = plan_job(settings, download(settings))
    with main_run(plan, "audit") as run:
        return audit_images(plan, extract(plan, plan.images, [plan.network]), run)
