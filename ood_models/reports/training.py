"""What a training stage made, and how well it did."""

from ood_models.reports.records import Summary
from ood_models.reports.tables import Table
from ood_models.storage.artifact import Artifact
from ood_models.training.job import HISTORY
from ood_models.training.objectives.tokenizer import ABOUT

HELD_OUT = "held_out_"


def summarise(name: str, dataset: str, trained: Artifact) -> Summary:
    """What `--json` prints: where the result is, and the last point of its curves."""
    history = trained.read_json(HISTORY)
    last = history["points"][-1]
    flag = "--tokenizer" if ABOUT in trained.names() else "--backbone"
    return {
        "headline": f"Trained {name} on {dataset} to step {last['step']:,}. Use it with {flag}.",
        "steps": last["step"],
        "output": trained.location(),
        "metrics": {key: value for key, value in last.items() if key not in ("step", "lr")},
        "unreadable": history["unreadable"],
    }


def tables(summary: Summary, brief: bool = False) -> list[Table]:
    metrics = summary["metrics"]
    rows = [
        [key.replace("_", " "), *(_cell(key, metrics[each + key]) for each in ("", HELD_OUT))]
        for key in metrics
        if not key.startswith(HELD_OUT)
    ]
    return [Table("At the end", ["", "Last training steps", "Held-out images"], rows)]


def _cell(key: str, value: float) -> str:
    return f"{100 * value:.1f}%" if key in ("accuracy", "commonest_token") else f"{value:.4g}"
