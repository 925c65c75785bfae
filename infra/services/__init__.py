"""Embedded Prefect and MLflow, `mood up`, deployments, and the child processes that they run in."""
