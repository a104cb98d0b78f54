"""A Task holds all that differs between kinds of model. Nothing else asks which kind it has."""

from __future__ import annotations

from runner.errors import InvalidInput, suggest
from runner.model import InputSpec
from runner.tasks.base import Task
from runner.tasks.bert_pretraining import BertPretraining
from runner.tasks.causal_lm import CausalLM
from runner.tasks.classification import Classification
from runner.tasks.generation import Generation
from runner.tasks.masked_lm import MaskedLM
from runner.tasks.seq2seq import Seq2Seq, Speech
from runner.tasks.text_classification import TextClassification

TASKS: dict[str, type[Task]] = {
    "generic": Task,
    "classification": Classification,
    "bert_pretraining": BertPretraining,
    "causal_lm": CausalLM,
    "generation": Generation,
    "masked_lm": MaskedLM,
    "seq2seq": Seq2Seq,
    "speech": Speech,
    "text_classification": TextClassification,
}


def task_of(inputs: InputSpec) -> Task:
    if inputs.task_name not in TASKS:
        raise InvalidInput(f"there is no task {inputs.task_name!r}. {suggest(inputs.task_name, TASKS)}")
    return TASKS[inputs.task_name](inputs)
