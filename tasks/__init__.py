"""Prefect tasks: thin wrappers around `ood_models` that take and return artifact references."""

import mood.infra  # noqa: F401  Switches telemetry off before Prefect is imported.
