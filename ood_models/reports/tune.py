"""A search's trials, and its winner."""

from typing import Any

from ood_models.errors import UserError
from ood_models.reports.records import Summary
from ood_models.reports.tables import Table, percent


def summarise(trials: list[dict[str, Any]], epochs: int) -> Summary:
    """What `--json` prints. The best trial is among those that ran all `epochs`."""
    notes = [f"Trial {each['trial']} failed: {each['error']}" for each in trials if each["error"]]
    finished = [each for each in trials if each["epochs"] == epochs]
    if not finished:
        raise UserError(" ".join(["No trial finished.", *notes]))
    best = max(finished, key=lambda each: each["auroc"])
    return {
        "headline": f"Trial {best['trial']} is best, with validation AUROC "
        f"{percent(best, 'auroc')}%. Pass the output as --config.",
        "best": best,
        "trials": trials,
        "notes": notes,
    }


def tables(summary: Summary, brief: bool = False) -> list[Table]:
    rows = [
        [
            str(each["trial"]),
            *(f"{value:.3g}" for value in each["settings"].values()),
            str(each["epochs"]),
            "" if each["auroc"] is None else percent(each, "auroc"),
        ]
        for each in summary["trials"]
    ]
    return [Table("Trials", ["Trial", *summary["best"]["settings"], "Epochs", "AUROC"], rows)]
