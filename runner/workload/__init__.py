"""From a Job to a Workload: a step with its data, from a model's code or from an executable file."""

from runner.workload.from_model import prepare

__all__ = ["prepare"]
