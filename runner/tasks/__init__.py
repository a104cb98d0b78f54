"""A Task holds all that differs between kinds of model. Nothing else asks which kind it has."""

from __future__ import annotations

from runner.errors import InvalidInput, suggest
from runner.model import InputSpec
from runner.tasks.base import Task
from runner.tasks.classification import Classification
from runner.tasks.masked_lm import MaskedLM

TASKS: dict[str, type[Task]] = {"generic": Task, "classification": Classification, "masked_lm": MaskedLM}


def task_of(inputs: InputSpec) -> Task:
    if inputs.task_name not in TASKS:
        raise InvalidInput(f"there is no task {inputs.task_name!r}. {suggest(inputs.task_name, TASKS)}")
    return TASKS[inputs.task_name](inputs)
