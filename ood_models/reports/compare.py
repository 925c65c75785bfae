"""Runs side by side, with paired bootstrap intervals on their differences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ood_models.errors import UserError
from ood_models.evaluation.measured import Measurement
from ood_models.evaluation.metrics import interval
from ood_models.reports.records import ClassScores, Summary
from ood_models.reports.tables import Table, percent
from ood_models.storage.artifact import Artifact, MissingArtifact, parquet_bytes

REPLICATES = "replicates.parquet"
FINGERPRINT_KEYS = ("test_fingerprint", "ood_fingerprints")


def replicates(results: Sequence[ClassScores]) -> bytes:
    """A Parquet file of each network's and detector's mean AUROC and its bootstrap replicates."""
    parts: dict[tuple[str, str], list[Measurement]] = {}
    backbones = {}
    for result in results:
        for detector, scored in result.by_detector.items():
            network = result.name if scored.fitting.normal is None else ""
            backbones[network, detector] = scored.network
            parts.setdefault((network, detector), []).extend(scored.measured().values())
    means = {names: Measurement.mean(each) for names, each in parts.items()}
    rows = [
        {
            "network": network,
            "detector": detector,
            "backbone": backbones[network, detector],
            "auroc": mean.values["auroc"],
            "replicates": mean.replicates,
            "weight": max(mean.weights.values()),
        }
        for (network, detector), mean in means.items()
    ]
    return parquet_bytes(pa.Table.from_pylist(rows))


def compare(runs: Mapping[str, Artifact]) -> Summary:
    """Each detector's AUROC in each run, less that of the first run's first detector.

    Every difference gets a paired 95% interval, so the runs must share their test images.
    """
    rows: list[dict[str, Any]] = []
    tasks, notes = [], []
    for name, run in runs.items():
        try:
            summary, found = run.read_json("summary.json"), run.read_table(REPLICATES).to_pylist()
        except MissingArtifact as error:
            raise UserError(f"{name} is not a finished sweep or benchmark: {error}.") from error
        facts = summary["provenance"]
        parts = [row["name"] for row in summary.get("classes", [])] or list(summary["distance"])
        tasks.append([parts, *map(facts.get, FINGERPRINT_KEYS)])
        if tasks[-1] != tasks[0]:
            raise UserError(
                f"{name} was tested on other images or classes than {next(iter(runs))}, so the "
                "two cannot be paired. Run both with the same data, --classes and --test-per-class."
            )
        notes += [f"{name[:8]}: {note}" for note in summary["notes"]]
        backbone = f"{facts['backbone']}, {facts['image_size']} px"
        rows += [{"run": name, "backbone": backbone} | row for row in found]
    first = np.array(rows[0]["replicates"])
    for row in rows:
        difference = row["auroc"] - rows[0]["auroc"]
        weight = row.pop("weight", 0) * (row is not rows[0])
        low, high = interval(difference, row.pop("replicates") - first, weight, weight)
        row |= {"difference": difference, "low": low, "high": high}
    headline = "Where an interval excludes 0, the choice of test images does not explain it."
    return {"headline": headline, "results": rows, "notes": notes}


def tables(summary: Summary, brief: bool = False) -> list[Table]:
    """The result of `compare` as one table. `brief` has no effect."""
    rows = [
        [
            row["run"][:8],
            " ".join(filter(None, (row["backbone"], row["network"]))),
            row["detector"],
            percent(row, "auroc"),
            *(
                (
                    f"{100 * row['difference']:+.2f}",
                    f"{100 * row['low']:+.2f} to {100 * row['high']:+.2f}",
                )
                if number
                else ("", "")
            ),
        ]
        for number, row in enumerate(summary["results"])
    ]
    header = ["Run", "Network", "Detector", "AUROC", "Difference", "95% interval"]
    return [Table("Mean AUROC against the first row", header, rows, labels=3)]
