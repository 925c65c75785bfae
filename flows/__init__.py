"""Prefect flows, which only wire tasks together, and the command line on top of them."""

import mood.infra  # noqa: F401  Switches telemetry off before Prefect is imported.
