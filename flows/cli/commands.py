"""The commands whose flags are settings: plan the job, run its flow, and show the result."""

import importlib
import pkgutil
from typing import Any

from mood.flows.catalog import FLOWS
from mood.flows.cli.session import any_workspace, session, show
from mood.flows.parameters import resolve
from mood.infra import workspace
from mood.infra.workspace.terminal import progress
from ood_models.errors import PartialFailure
from ood_models.settings import NetworkSettings, ScoreSettings


def run(name: str, given: dict[str, Any], as_json: bool) -> None:
    """Run a flow. It is planned first, so that a mistake shows before any service starts."""
    entry = FLOWS[name]

    def load() -> Any:
        importlib.import_module("mlflow")
        return pkgutil.resolve_name(entry.function)

    with session(name) as screen:
        settings: Any = resolve(entry.settings, given)
        with progress("Checking the data and the network", None):
            from mood.infra.workspace.locations import find_data

            # A typo need not wait for PyTorch.
            has_data = isinstance(settings, NetworkSettings)
            source = find_data(settings.dataset, settings) if has_data else None
            from mood.infra.services.prefect_server import prefect_api
            from mood.tasks.planner import make_plan, planned_ahead

            planned_ahead[settings] = make_plan(settings, source)
        # The results are shown while an embedded server is still shutting down.
        with prefect_api(meanwhile=load):
            failure = None
            reports = importlib.import_module(f"ood_models.reports.{entry.reports or name}")
            try:
                summary = load()(**given)
            except PartialFailure as partial:
                failure, summary = partial, partial.summary
            if summary:
                show(screen, summary, as_json, reports.tables(summary, brief=True))
            if failure:
                raise failure


def score(given: dict[str, Any], as_json: bool) -> None:
    """Score files in this process, with no flow and no service."""
    with any_workspace(), session("score") as screen:
        settings = resolve(ScoreSettings, given)
        from ood_models.serving.batch import score_files

        summary = score_files(settings, workspace.storage(), progress)
        show(screen, summary, as_json, [])
        settings.gate(summary)
