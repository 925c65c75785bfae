"""What is made of a whole dataset's features: a table of them, or an audit."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from mood.infra.tracking.mlflow_runs import Run
from mood.tasks.results import about, publish
from mood.tasks.step import step
from ood_models.errors import UserError, list_with_reasons
from ood_models.features.references import FeatureSets
from ood_models.plans.survey import SurveyPlan
from ood_models.reports import audit, embed
from ood_models.reports.records import Summary
from ood_models.reports.table_files import write_table
from ood_models.reports.tables import csv_bytes
from ood_models.storage.destination import staging


def _write(parts: Iterable[list[dict]], schema: pa.Schema, out: Path | None) -> Summary:
    """Write the table if a file is named, and say where it is."""
    if not out:
        return {}
    with staging(out) as work:
        write_table(parts, schema, work, out)
    return {"output": str(out)}


@step
def write_embeddings(plan: SurveyPlan, features: FeatureSets, run: Run) -> Summary:
    """Write each readable image's path, split, label and embedding."""
    found, summary = features.train.load(), about(plan, run, features)
    count, width = found.features.embeddings.shape
    if not count:
        raise UserError(f"No image is readable: {list_with_reasons(found.unreadable)}.")
    del summary["report"]
    summary |= _write(embed.rows(found, plan.splits_of(found)), embed.SCHEMA, plan.out)
    summary |= {"headline": f"Wrote {count:,} embeddings of {width:,} dimensions."}
    sizes = {"images": count, "dimensions": width}
    return publish(plan, run, summary | sizes, embed.tables, sizes, {})


@step
def audit_images(plan: SurveyPlan, features: FeatureSets, run: Run) -> Summary:
    """Publish the dataset's outliers, copies, wrong labels and leaks."""
    found = features.train.load()
    result, rows = audit.findings(found, plan.splits_of(found))
    summary = about(plan, run, features) | audit.summarise(result)
    summary |= _write([rows], audit.SCHEMA, plan.out)
    files = {
        "report.html": audit.page(summary, result, found.images, features.train.pixel_range),
        "audit.csv": csv_bytes(audit.SCHEMA.names, (row.values() for row in rows)),
    }
    return publish(plan, run, summary, audit.tables, summary["problems"], files)
