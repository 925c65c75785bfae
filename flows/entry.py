"""What the flows that users start have in common."""

import os
from collections.abc import Callable
from typing import Any

from prefect import Flow, State, get_client
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.states import Completed, Failed

from mood.flows import forms
from mood.flows.parameters import S, resolve
from mood.infra import workspace
from mood.infra.cluster import remote
from mood.infra.services.prefect_server import prefect_api
from mood.infra.tracking import liveness
from mood.infra.tracking.mlflow_runs import tracking_uri
from mood.infra.workspace.terminal import record
from ood_models.errors import PartialFailure, RateExceeded, ServiceError, UserError
from ood_models.settings.names import run_name, run_tags


class EntryFlow(Flow):
    """A flow that starts an embedded Prefect server if it is called without one."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with prefect_api():
            return super().__call__(*args, **kwargs)


def entry_flow(kind: type[S]) -> Callable[[Callable[[S], Any]], EntryFlow]:
    """Make `body(settings)` the flow `mood`, named for its work and ending with its headline."""
    signature = forms.signature(kind)

    def decorate(body: Callable[[S], Any]) -> EntryFlow:
        def run(*args: Any, **kwargs: Any) -> State:
            try:
                settings = _named(kind, signature.bind(*args, **kwargs).arguments)
                record(_resolved_services())
                with liveness.heartbeat(flow_run.id), remote.session():
                    liveness.close_dead_runs()  # After the heartbeat, as we may be killed here too.
                    summary = body(settings)
            except (UserError, PartialFailure, RateExceeded, ServiceError) as error:
                return Failed(message=str(error), data=error)  # A caller still gets it raised.
            return Completed(message=summary["headline"], data=summary)

        annotations = {name: each.annotation for name, each in signature.parameters.items()}
        for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(run, attribute, getattr(body, attribute))
        run.__signature__, run.__annotations__ = signature, annotations  # type: ignore[attr-defined]
        return EntryFlow(
            run,
            name="mood",
            validate_parameters=False,  # `resolve` does it, with messages that name the flag.
        )

    return decorate


def _named(kind: type[S], given: dict[str, Any]) -> S:
    """The checked settings, after which the current flow run is named and tagged."""
    name, tags = f"{kind.COMMAND} · wrong parameters", [kind.COMMAND]
    try:
        settings = resolve(kind, given)
        name, tags = run_name(settings), run_tags(settings)
        return settings
    finally:
        with get_client(sync_client=True) as client:
            client.update_flow_run(flow_run.id, name=name, tags=sorted({*flow_run.tags, *tags}))


def _resolved_services() -> str:
    places = {
        "Prefect": get_current_settings().api.url or "",
        "MLflow": tracking_uri(),
        "Ray": os.environ.get("RAY_ADDRESS") or "embedded, if a stage needs it",
        "Storage": workspace.storage(),
    }
    return "; ".join(
        f"{name}: {workspace.without_credentials(place)}" for name, place in places.items()
    )
