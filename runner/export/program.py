"""The signature of an exported step, which both exporters fill in and the runtime binds.

batch/KEY, state/NAME, learning_rate, step, seed, randomness  ->  output/KEY, next/NAME

The graph of a step with micro-batches takes one of them at a time, and its number as `micro_batch`.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from runner.errors import ExportError
from runner.export.graph import Array, Graph, Rewrite, Value
from runner.export.randomness import Randomness
from runner.export.update import clipped, update
from runner.origins import Origin
from runner.protocol.optimizer import GRADIENT, KEEPS_GRADIENTS, Optimizer
from runner.step import GRADIENT_NORM, Step, slot_name
from runner.storage.files import atomically

BATCH, STATE, OUTPUT, NEXT = "batch/", "state/", "output/", "next/"
SUM = "gradient_sum"  # a slot of the graph's own, which is zero between updates
DATA_DEPENDENT = "a shape or a branch depends on a tensor's values"
PAGE = 65536  # ONNX Runtime maps external data at aligned offsets without copying it
FLOAT8 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)


class Program:
    """A graph under construction, with a step's inputs declared."""

    def __init__(self, step: Step, rewrites: Collection[Rewrite] = ()) -> None:
        self.step, self._parameters = step, step.trainable()
        self.graph = Graph(rewrites)
        self.batch = {key: self._declare(BATCH + key, tensor) for key, tensor in step.sample.items()}
        self.weights = {name: self._declare(STATE + name, tensor) for name, tensor in step.weights().items()}
        self.rate = self.graph.input("learning_rate", (), np.float32)
        self.step_number = self.graph.input("step", (), np.int64)
        seed, enabled = self.graph.input("seed", (), np.int64), self.graph.input("randomness", (), bool)
        draw = self.step_number
        if step.micro_batches > 1:
            self._micro_batch = self.graph.input("micro_batch", (), np.int64)
            draw = self.step_number * step.micro_batches + self._micro_batch
        self.randomness = Randomness(seed, draw, enabled)

    def finish(
        self, results: Mapping[str, Value], buffers: Mapping[str, Value], gradients: dict[str, Value]
    ) -> onnx.ModelProto:
        """`buffers` are as the passes leave them, and `gradients` those of the parameters that the loss depends on."""
        changed = {name: value for name, value in buffers.items() if value is not self.weights[name]}
        for name, value in changed.items():
            if (new := list(value.shape)) != (old := list(self.weights[name].shape)):
                raise ExportError(f"buffer {name} changes its shape from {old} to {new}, but shapes must be static")
        outputs = {OUTPUT + key: value for key, value in results.items()}
        if self.step.optimizer == KEEPS_GRADIENTS:
            with self.graph.at(Origin("", "backward", f"{__file__}:{Program._kept.__code__.co_firstlineno}")):
                outputs |= {NEXT + slot_name(name, GRADIENT): self._kept(name, g) for name, g in gradients.items()}
        elif self.step.optimizer:
            with self.graph.at(Origin("", "update", f"{__file__}:{Program._update.__code__.co_firstlineno}")):
                outputs |= self._update(self.step.optimizer, gradients)
        return self.graph.to_model(outputs | {NEXT + name: value for name, value in changed.items()})

    def _kept(self, name: str, gradient: Value) -> Value:
        """For an update on the host. The first micro-batch starts a new sum."""
        total = self._declare(STATE + slot_name(name, GRADIENT), self._parameters[name])
        if self.step.micro_batches == 1:
            return gradient
        return self._micro_batch.apply("Equal", 0).where(0, total) + gradient / self.step.micro_batches

    def _update(self, optimizer: Optimizer, gradients: dict[str, Value]) -> dict[str, Value]:
        """The outputs that it adds. With micro-batches, all but the last only add to a sum of gradients."""
        trainable, count = self._parameters, self.step.micro_batches
        kept = (*optimizer.slots, SUM) if count > 1 else optimizer.slots
        slots = {slot_name(name, slot): trainable[name] for name in gradients for slot in kept}
        state = self.weights | {name: self._declare(STATE + name, like) for name, like in slots.items()}
        sums, outputs = {}, {}
        if count > 1:
            sums = gradients = {name: state[slot_name(name, SUM)] + g / count for name, g in gradients.items()}
        if optimizer.max_grad_norm is not None:
            gradients, outputs[OUTPUT + GRADIENT_NORM] = clipped(gradients, optimizer.max_grad_norm)
        changed = update(optimizer, state, gradients, self.rate, self.step_number)
        if count > 1:
            last = self._micro_batch.apply("Equal", count - 1)
            changed = {name: last.where(value, state[name]) for name, value in changed.items()}
            changed |= {slot_name(name, SUM): last.where(0, total) for name, total in sums.items()}
        return outputs | {NEXT + name: value for name, value in changed.items()}

    def _declare(self, name: str, like: torch.Tensor) -> Value:
        like = torch.view_as_real(like.detach().resolve_conj()) if like.is_complex() else like
        return self.graph.input(name, like.shape, numpy_dtype(like.dtype))


def as_array(x: torch.Tensor) -> Array:
    """As the graph takes it. A complex tensor gets a last axis with its real and imaginary parts."""
    if x.dtype == torch.float8_e4m3fn:
        return x.view(torch.uint8).numpy().view(FLOAT8)
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).numpy()


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise ExportError(f"tensors of type {dtype} cannot be exported") from None


def cannot_export(exporter: str, operator: str, origin: Origin, cause: str) -> ExportError:
    return ExportError(f"{exporter} cannot export {operator} in {origin}: {cause.rstrip('.')}.")


def save(model: onnx.ModelProto, path: Path, frozen: Mapping[str, Array]) -> None:
    """Write `model` with the inputs in `frozen` turned into constants, which the runtime can fold.

    Their values go into a file beside it, so that no size of model meets protobuf's limit of 2 GB.
    """
    saved = onnx.ModelProto()
    saved.CopyFrom(model)
    del saved.graph.input[:]
    saved.graph.input.extend(value for value in model.graph.input if value.name not in frozen)
    if frozen:
        data_path = path.with_suffix(".weights")
        with atomically(data_path) as partial, partial.open("wb") as file:
            for name, array in frozen.items():
                if array.nbytes < PAGE:
                    saved.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
                    continue
                offset = file.seek(-file.tell() % PAGE, 1)
                file.write(np.ascontiguousarray(array).data)
                tensor = saved.graph.initializer.add(name=name, dims=array.shape, data_location="EXTERNAL")
                tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                for key, value in {"location": data_path.name, "offset": offset, "length": array.nbytes}.items():
                    tensor.external_data.add(key=key, value=str(value))
    with atomically(path) as partial:
        partial.write_bytes(saved.SerializeToString())
