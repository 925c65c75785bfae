"""What the flows that users start have in common."""

import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

from prefect import Flow
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from pydantic import Field

from mood.flows.parameters import S, parameters, resolve
from mood.infra import workspace
from mood.infra.cluster import remote
from mood.infra.services.prefect_server import prefect_api
from mood.infra.tracking import liveness
from mood.infra.tracking.mlflow_runs import tracking_uri
from mood.infra.workspace.terminal import record


class EntryFlow(Flow):
    """A flow that starts an embedded Prefect server if it is called without one."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with prefect_api():
            return super().__call__(*args, **kwargs)


def entry_flow(kind: type[S]) -> Callable[[Callable[[S], Any]], EntryFlow]:
    """Make `body(settings)` the flow `mood`, with one flat parameter for each setting.

    They are flat because Prefect cannot set one field of a nested parameter from its command line.
    """

    def decorate(body: Callable[[S], Any]) -> EntryFlow:
        def run(*args: Any, **kwargs: Any) -> Any:
            settings = resolve(kind, signature.bind(*args, **kwargs).arguments)
            record(_resolved_services())
            with liveness.heartbeat(flow_run.id), remote.session():
                liveness.close_dead_runs()  # After the heartbeat, as we may be killed here too.
                return body(settings)

        annotations = {}
        for each in parameters(kind):
            one = each.type | int if each.repeats and each.type is str else each.type
            accepted = list[one] | one if each.repeats else one  # type: ignore[valid-type]
            annotations[each.name] = Annotated[accepted | None, Field(description=each.help)]
        either = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature(
            [
                inspect.Parameter(n, either, default=None, annotation=a)
                for n, a in annotations.items()
            ]
        )
        for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(run, attribute, getattr(body, attribute))
        run.__signature__, run.__annotations__ = signature, annotations  # type: ignore[attr-defined]
        return EntryFlow(
            run,
            name="mood",
            validate_parameters=False,  # `resolve` does it, with messages that name the flag.
        )

    return decorate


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
