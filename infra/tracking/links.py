"""Addresses of runs in the two UIs. For embedded services they work while `mood up` runs."""

from urllib.parse import quote, urlencode

from mood.infra import workspace

ADDRESS = "address.txt"
DEFAULTS = {"prefect": "http://127.0.0.1:4200", "mlflow": "http://127.0.0.1:5000"}


def remember(service: str, origin: str) -> None:
    """Note where `mood up` serves a UI, so that later runs link to the same port."""
    (workspace.folder(service) / ADDRESS).write_text(origin)


def _last(service: str) -> str:
    """Where `mood up` last served it, or would by default."""
    file = workspace.folder(service) / ADDRESS
    return file.read_text() if file.exists() else DEFAULTS[service]


def prefect_run(flow_run: str) -> str:
    """The page of a flow run."""
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    secret = settings.api.auth_string
    embedded = secret is not None and secret.get_secret_value() == workspace.secret()
    ui = _last("prefect") if embedded else workspace.without_credentials(settings.ui_url or "")
    return f"{ui}/runs/flow-run/{flow_run}"


def mlflow_page(tracking_uri: str, path: str, **view: str) -> str:
    """A page of the MLflow at `tracking_uri`, in its mode for training runs."""
    served = tracking_uri.startswith("http")
    ui = workspace.without_credentials(tracking_uri).rstrip("/") if served else _last("mlflow")
    query = urlencode({"workflowType": "machine_learning"} | view, quote_via=quote)
    return f"{ui}/#/{path}?{query}"
