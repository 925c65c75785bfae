"""MLflow: runs, logged models, and closing the runs of killed processes."""
