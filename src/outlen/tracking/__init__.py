"""All that uses MLflow: runs, the model registry and the UI."""
