"""Methods side by side: MOOD's Table A4, and what each method's training cost."""

from collections.abc import Mapping, Sequence

import numpy as np

from ood_models.reports.published import of_methods
from ood_models.reports.records import Scored, Summary
from ood_models.reports.tables import Table, percent
from ood_models.storage.artifact import Artifact
from ood_models.training.job import HISTORY

COST = ["Steps", "Minutes"]


def training_cost(runs: Sequence[Scored]) -> Summary:
    """A detector's network, and the steps and seconds of its training, as means over the runs.

    A pair of networks counts both. There are no figures for a network that has no record of them.
    """
    stored = [network.weights for each in runs for network in each.fitting.features.networks]
    trained = [each for each in stored if isinstance(each, Artifact) and HISTORY in each.names()]
    histories = [each.read_json(HISTORY) for each in trained]
    known = [key for key in ("steps", "seconds") if histories and all(key in h for h in histories)]
    costs = {key: float(np.sum([h[key] for h in histories]) / len(runs)) for key in known}
    return {"network": runs[0].network} | costs


def cost_cells(cost: Mapping[str, float]) -> list[str]:
    """A `training_cost` under the headings COST."""
    steps, seconds = cost.get("steps"), cost.get("seconds")
    return [f"{steps:,.0f}" if steps else "", f"{seconds / 60:.1f}" if seconds else ""]


def _cost_note(summary: Summary) -> str:
    facts = summary["provenance"]
    return f"Minutes are wall-clock time on {facts['device']}, in {facts['precision']}."


def benchmark_tables(summary: Summary) -> list[Table]:
    """The cost of each arm's training, if any was trained."""
    trained = {arm: cost for arm, cost in summary["training"].items() if "steps" in cost}
    rows = [[arm, cost["network"], *cost_cells(cost)] for arm, cost in trained.items()]
    header = ["Network", "Architecture", *COST]
    return [Table("Training", header, rows, labels=2, note=_cost_note(summary))] if rows else []


def sweep_tables(summary: Summary, brief: bool) -> list[Table]:
    """Each method's AUROC for each class, unless `brief`; then its mean and its cost."""
    costs, published = summary["training"], of_methods(summary)
    results = {each["detector"]: each for each in summary["detectors"]}
    columns = {}
    for method, cost in costs.items():
        result = results[cost["detector"]]
        named = {row["name"]: row for row in result["classes"]} | {None: result["mean"]}
        theirs = published.get(method, {})
        columns[method] = {
            name: percent(row, "auroc") + (f" ({theirs[name]:.1f})" if name in theirs else "")
            for name, row in named.items()
        }
    note = "AUROC (%)."
    if published.keys() & costs.keys():
        note += " Published figures, for the whole dataset and full training, are in brackets."
    names = dict.fromkeys(name for cells in columns.values() for name in cells if name is not None)
    rows = [[n or "Mean", *(c.get(n, "") for c in columns.values())] for n in [*names, None]]
    by_class = Table("Methods by class", ["Normal class", *columns], rows, totals=1, note=note)
    rows = [[name, c["network"], columns[name][None], *cost_cells(c)] for name, c in costs.items()]
    note = f"{note} Training is for one class. {_cost_note(summary)}"
    means = Table("Methods", ["Method", "Network", "AUROC", *COST], rows, labels=2, note=note)
    return [means] if brief else [by_class, means]
