"""Building a Workload from a model's code, its weights and its data."""

from __future__ import annotations

import dataclasses
import logging
from typing import Collection, NamedTuple

import torch
from torch import nn

from runner.checks.zero_init import randomize_zero_init
from runner.data import Feed
from runner.devices.casting import widened, widened_batch
from runner.errors import InvalidInput
from runner.executables.manifest import ModelFacts
from runner.executables.model_exec import ExecutableFile
from runner.host.imports import instantiate
from runner.host.seeding import seed_everything
from runner.model import InputSpec, Model
from runner.protocol.events import Reporter, Update
from runner.protocol.job import Job
from runner.protocol.result import DataProvenance, Provenance, WeightsProvenance
from runner.reference import find_place
from runner.step import State, Step, Tensors
from runner.storage.weights import WeightsFile, fingerprint
from runner.tasks import task_of
from runner.tasks.base import Classes, Task
from runner.workload import feeds
from runner.workload.base import Workload
from runner.workload.first_call import first_call
from runner.workload.fitting import require_pass_fits
from runner.workload.fp8 import LinearFP8, with_fp8
from runner.workload.initial_weights import build_network, read_named_weights

log = logging.getLogger(__name__)

DATA_WITHOUT_A_PATH = ("samples", "synthetic", "mnist")
NEW_TOKENS = 16


class Head(NamedTuple):
    size: int | None
    ids: list[str] | None  # the names of its classes
    is_new: bool  # a checkpoint's head may have another size, and is then not loaded


class FromModel:
    """The public methods after `build` are those that the builder for executable files replaces."""

    file: ExecutableFile | None = None

    def __init__(self, job: Job, report: Reporter, lacking: Collection[torch.dtype] = ()) -> None:
        """Tensors of the types in `lacking` are cast to float32."""
        self.job, self.report, self.lacking = job, report, lacking
        self.place = find_place(job.reference_device)

    def build(self) -> Workload:
        job, report, training = self.job, self.report, self.job.mode.trains
        seed_everything(job.seed)
        model = self.model()
        model.inputs = self._inputs(model.inputs)
        task, checkpoint = task_of(model.inputs), read_named_weights(job, model) or self.default_weights()

        report.stage("data", "Reading the data")
        feed = feeds.open_feed(job, model.inputs, training, first_step=self.start().step)
        self._report_batch_size(feed)

        report.stage("setup", "Loading the weights")
        head = self.head(model, feed, checkpoint)
        network, source = build_network(job, model, head.size, checkpoint, new_head=head.is_new)
        randomized = not training and source == "random"
        weights = WeightsProvenance(source=source, sha256=fingerprint(network.state_dict()), woken=randomized)
        network = self.with_fp8(widened(network, self.lacking))

        report.stage("data", "Reading the first batch")
        step, classes = self.step(task, network, feed.first_batch(), head.ids)
        if classes:
            feed = feeds.with_labels(job, feed, classes)
            step = dataclasses.replace(step, sample=feed.with_labels(step.sample, next(feed.indices())))
        if randomized:
            randomize_zero_init(step)
        repeat_batch, start = feeds.repeats_batch(job, feed.dataset), self.start()
        steps = feeds.count_steps(job, feed, repeat_batch)
        if training:
            schedule, iterations = job.optimizer.schedule(start.step + steps), job.mode.device_iterations
            step = dataclasses.replace(step, optimizer=job.optimizer, schedule=schedule, device_iterations=iterations)
        facts = self.facts(step, model, feed, head, classes, source)

        evaluation = self.evaluation(model, feed, classes) if classes and feeds.wants_evaluation(job, feed) else None
        if job.mode.min_accuracy is not None and not (evaluation if training else task.has_targets(feed, step.sample)):
            raise InvalidInput("mode.min_accuracy needs a classifier, and data in folders of its classes")
        if job.mode.eval_every and training and not evaluation:
            raise InvalidInput("mode.eval_every needs a classifier, and data with labels")
        data = _data_provenance(model, feed, step, evaluation)
        report.provenance(Provenance(weights=weights, data=data, seed=job.seed))
        if job.skip_damaged:
            report.send(Update(metrics={"skipped_files": len(data["skipped"])}))
        shown = None if head.size == 0 else task.shown_classes(feed, classes)  # without a head it returns features
        return Workload(
            step, self.place, feed, steps, repeat_batch, task, facts, model, shown, evaluation, start, self.file
        )

    def model(self) -> Model:
        assert self.job.model
        return instantiate(self.job.model, Model)

    def default_weights(self) -> WeightsFile | None:
        """For a job without `model.checkpoint`. None leaves them to the model."""
        return None

    def head(self, model: Model, feed: Feed, checkpoint: WeightsFile | None) -> Head:
        """Training on folders of classes gives the head one output for each of them."""
        is_new = feed.training and bool(feed.dataset.classes)
        ids = list(feed.dataset.classes) if is_new else (checkpoint and checkpoint.classes) or model.class_names
        model.class_names = ids
        return Head(len(ids) if ids else model.num_classes, ids, is_new)

    def with_fp8(self, network: nn.Module) -> nn.Module:
        if not self.job.fp8:
            return network
        network = with_fp8(network, self.job.fp8)
        if not (layers := sum(isinstance(module, LinearFP8) for module in network.modules())):
            raise InvalidInput("model.fp8=true would change nothing: the model has no nn.Linear layer")
        self.report.provenance(Provenance(fp8_layers=layers))
        return network

    def step(self, task: Task, model: nn.Module, batch: Tensors, ids: list[str] | None) -> tuple[Step, Classes | None]:
        """The step without its optimizer and labels, and the classes of its head."""
        job, module = self.job, task.wrap(model)
        step = Step(
            module, batch, seed=job.seed, root=task.root, micro_batches=job.micro_batches, replicas=job.replicas
        )
        # A model that computes its own loss may return it only in training mode.
        trains = job.mode.trains and not task.adds_loss
        require_pass_fits(dataclasses.replace(step, optimizer=job.optimizer) if job.mode.trains else step)
        outputs = first_call(dataclasses.replace(step, optimizer=job.optimizer) if trains else step, self.place)
        return step, task.head_classes(outputs, ids)

    def start(self) -> State:
        return State({})

    def facts(self, step: Step, model: Model, feed: Feed, head: Head, shown: Classes | None, source: str) -> ModelFacts:
        job, inputs, plugin = self.job, model.inputs, self.job.model
        assert plugin
        keys = {"_target_": plugin.target, **plugin.options, "pretrained": job.weights.pretrained, "fp8": bool(job.fp8)}
        takes_images = bool(inputs.preprocessing) or job.data.name == "images"
        data_without_a_path = "samples" if takes_images else "synthetic"
        return ModelFacts(
            name=keys.get("name") or keys.get("factory") or plugin.name,
            choice=plugin.name,
            keys={**keys, **(vars(job.fp8) if job.fp8 else {})},
            data=job.data.name if job.data.name in DATA_WITHOUT_A_PATH else data_without_a_path,
            batch_size=feed.batch_size // job.micro_batches,
            input_shape=list(inputs.shape) if inputs.batch is None else None,
            preprocessing=inputs.preprocessing,
            text=vars(inputs.text) if inputs.text else None,
            num_classes=head.size,
            class_ids=list(shown.ids) if shown else None,
            labels=list(shown.labels) if shown else None,
            weights_source=source,
            task=inputs.task,
            problem_type=inputs.problem_type,
            tokens=vars(inputs.tokens) if inputs.tokens else None,
        )

    def evaluation(self, model: Model, feed: Feed, classes: Classes) -> Feed | None:
        return feeds.evaluation_feed(self.job, model.inputs, feed, classes)

    def _inputs(self, inputs: InputSpec) -> InputSpec:
        if self.job.mode.name == "generate":
            return task_of(inputs).for_generation(self.job.mode.steps or NEW_TOKENS)
        return dataclasses.replace(inputs, batch=inputs.batch and widened_batch(inputs.batch, self.lacking))

    def _report_batch_size(self, feed: Feed) -> None:
        asked, actual = self.job.batch_size, feed.batch_size // self.job.micro_batches
        if actual != asked:
            self.report.send(Update(config={"batch_size": actual}))
            self.report.provenance(Provenance(asked_batch_size=asked))
            if self.job.chose_batch_size:
                log.warning(f"batch_size={asked} is not used: {feed.dataset.description} has {feed.batch_size} rows.")


def _data_provenance(model: Model, feed: Feed, step: Step, evaluation: Feed | None) -> DataProvenance:
    data = DataProvenance(source=feed.dataset.description, examples=len(feed.dataset), batch_size=feed.batch_size)
    data["first_batch_sha256"] = fingerprint(step.sample)
    if evaluation:
        data["evaluated_on"] = evaluation.dataset.description
    data["skipped"] = sorted({*feed.dataset.skipped, *(evaluation.dataset.skipped if evaluation else ())})
    if model.inputs.preprocessing:
        data["preprocessing"] = model.inputs.preprocessing
    if model.inputs.tokens:
        data["tokenizer"] = model.inputs.tokens.source or "bytes"
    return data
