"""The process that runs one job. It imports neither Hydra nor MLflow, and runs on Python 3.8 with torch 2.0.1."""
