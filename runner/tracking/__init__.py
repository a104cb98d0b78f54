"""Recording jobs and sweeps in MLflow."""
