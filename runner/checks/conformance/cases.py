"""The conformance cases. When one passes, its docstring is shown as the reason."""

from __future__ import annotations

import dataclasses
from typing import Callable

from torch import nn

from runner.checks.conformance.harness import SGD, STEPS, Harness, classifier, expect, pictures, tied, words
from runner.data import BatchSource
from runner.devices.base import Feature
from runner.executables import skeleton
from runner.protocol.optimizer import Optimizer, Schedule
from runner.step import State, snapshot

Case = Callable[[Harness], None]
CASES: dict[Case, tuple[Feature, ...]] = {}

PLAIN_SGD = Optimizer("sgd", 0.1)
# An eps near the gradients' size, so that it matters where it is added.
ADAMW = Optimizer("adamw", 0.02, beta1=0.8, beta2=0.95, eps=1e-2, weight_decay=0.5)


def case(*needs: Feature) -> Callable[[Case], Case]:
    def register(function: Case) -> Case:
        CASES[function] = needs
        return function

    return register


@case()
def inference(harness: Harness) -> None:
    """reads a source from its start position, and keeps earlier outputs"""
    harness.follows_torch(classifier(), pictures(start=3))


@case()
def sgd(harness: Harness) -> None:
    """momentum, weight decay on matrices alone, BatchNorm's statistics"""
    harness.follows_torch(classifier(SGD), pictures())


@case()
def unusual_tensors(harness: Harness) -> None:
    """integer inputs, tied and frozen weights, a buffer that is a view"""
    harness.follows_torch(tied(), words())


@case()
def static_shapes(harness: Harness) -> None:
    """refuses a batch of another shape, or computes it correctly"""
    step = classifier()
    executable = harness.compile(step)
    try:
        outcomes = list(executable.run(pictures(rows=5), STEPS))
    except Exception:
        return
    harness.judge(step, pictures(rows=5), outcomes, executable)


@case("dynamic_shapes")
def dynamic_shapes(harness: Harness) -> None:
    """takes batches of other shapes in one program, in inference and in training"""
    for optimizer in (None, PLAIN_SGD):
        step = classifier(optimizer, takes_any_shape=True)
        executable = harness.compile(step)
        for rows in (5, 11, 5):
            executable.write_state(step.initial_state())
            harness.follows_torch(step, pictures(rows=rows), executable)


@case()
def written_weights(harness: Harness) -> None:
    """computes with the weights that it is given, in inference and in training"""
    for optimizer in (None, PLAIN_SGD):
        executable, other = harness.compile(classifier(optimizer)), classifier(optimizer, seed=1)
        list(executable.run(pictures(), 1))
        executable.write_state(State(snapshot(other.weights())))
        harness.follows_torch(other, pictures(), executable)


@case()
def state(harness: Harness) -> None:
    """its state is a copy with the step number; a run's schedule replaces the step's"""
    step = classifier(PLAIN_SGD)
    executable = harness.compile(step)
    first = executable.read_state()
    list(executable.run(pictures(), 2, schedule=Schedule(0.0)))
    idle = executable.read_state()
    list(executable.run(pictures(), 1))
    steps = (first.step, idle.step, executable.read_state().step)
    expect(steps == (0, 2, 3), f"the step numbers are {steps}, not (0, 2, 3)")
    for name, initial in step.trainable().items():
        expect(first.weights[name].equal(initial), f"{name} changed in compiling, or is not read as a copy")
        expect(idle.weights[name].equal(initial), f"{name} moved at a rate of zero")


@case()
def two_programs(harness: Harness) -> None:
    """two executables take turns, each with a state of its own"""
    steps = [classifier(SGD, seed=seed) for seed in (0, 1)]
    executables = [harness.compile(step) for step in steps]
    turns = [[list(each.run(pictures(start), 1))[0] for each in executables] for start in range(STEPS)]  # noqa: RUF015
    for step, outcomes, executable in zip(steps, zip(*turns), executables):
        harness.judge(step, pictures(), outcomes, executable)


@case()
def dropout(harness: Harness) -> None:
    """draws new masks in each step"""
    step = classifier(PLAIN_SGD, nn.Dropout(0.5))
    outcomes = harness.compile(step).run(BatchSource.repeating(step.sample), STEPS, schedule=Schedule(0.0))
    expect(len({float(outcome.outputs["loss"]) for outcome in outcomes}) > 1, "every step has the same loss")


@case("randomness_switch")
def randomness_switch(harness: Harness) -> None:
    """with its randomness off, dropout is the identity"""
    executable = harness.compile(classifier(SGD, nn.Dropout(0.5)))
    outcomes = list(executable.run(pictures(), STEPS, randomness=False))
    harness.judge(classifier(SGD, nn.Identity()), pictures(), outcomes, executable)


@case("adamw")
def adamw(harness: Harness) -> None:
    """torch's AdamW, with its bias correction, eps and decay"""
    harness.follows_torch(classifier(ADAMW), pictures())


@case("warmup")
def warmup(harness: Harness) -> None:
    """a rate that changes with each step"""
    step = classifier(dataclasses.replace(SGD, warmup=0.5), schedule=Schedule(0.2, 0.5, STEPS))
    harness.follows_torch(step, pictures())


@case("max_grad_norm")
def max_grad_norm(harness: Harness) -> None:
    """clips by the global norm"""
    harness.follows_torch(classifier(dataclasses.replace(SGD, max_grad_norm=0.2)), pictures())


@case("accumulation")
def accumulation(harness: Harness) -> None:
    """micro-batches give the update of the whole batch"""
    harness.follows_torch(classifier(SGD, nn.Identity(), micro_batches=4), pictures())


@case("replicas", "accumulation")
def replicas(harness: Harness) -> None:
    """two replicas that accumulate give the update of the whole batch"""
    harness.follows_torch(classifier(SGD, nn.Identity(), micro_batches=4, replicas=2), pictures())


@case("device_iterations")
def device_iterations(harness: Harness) -> None:
    """each iteration has its own batch, update and outcome"""
    harness.follows_torch(classifier(SGD, device_iterations=2), pictures())


@case("resume")
def resume(harness: Harness) -> None:
    """another executable goes on from the state, the optimizer's included"""
    step = classifier(ADAMW if "adamw" in harness.device.features else SGD)
    first = harness.compile(step)
    outcomes = list(first.run(pictures(), 2))
    halfway, second = first.read_state(), harness.compile(step)
    second.write_state(halfway)
    harness.judge(step, pictures(), [*outcomes, *second.run(pictures(2), STEPS - 2)], second)


@case("executables")
def executables(harness: Harness) -> None:
    """a saved program loads beside the model, and without it"""
    for step in (classifier(), classifier(SGD)):
        compiled = harness.compile(step)
        tensors = skeleton.module_from_specs(skeleton.weight_specs(step), snapshot(step.weights()))
        without_code = dataclasses.replace(step, module=skeleton.under(step.root, tensors), has_code=False)
        for loader in (step, without_code):
            compiled.save(saved := harness.folder(), alone=not loader.has_code)
            loaded = harness.device.load(loader.copy(), saved, harness.folder())
            harness.follows_torch(step, pictures(), harness.keep(loaded))
