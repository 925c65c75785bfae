"""The workspace and the services that flows run on.

Importing this package switches off the libraries' telemetry. They read these settings when they
are imported, so `mood.flows` and `mood.tasks` import it first.
"""

import os

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled",
)
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # Its own 7 take four minutes.
