"""The machine and the Python process that a job runs in."""
