"""ResNet-18's inference in int8 against float32, on the same runtime. It needs a quiet machine."""

import contextlib
import functools
import tempfile

import torch

import runner
from benchmarks.measuring import compare, job, step_ms

BATCH_SIZE, ROUNDS, STEPS = 8, 9, 5


def main() -> None:
    images = torch.randn(BATCH_SIZE, 3, 224, 224)
    for device in ("onnxruntime", "openvino"):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.ExitStack() as stack:
            sides = {}
            for name, recipe in {"float32": "null", "int8": "int8"}.items():
                job(
                    f"device={device}",
                    "mode=compile",
                    "mode.target=infer",
                    f"batch_size={BATCH_SIZE}",
                    f"model.quantize={recipe}",
                )
                compiled = stack.enter_context(runner.load("out/model.exec"))
                sides[name] = step_ms(functools.partial(compiled, input=images), STEPS)
            compare(f"ResNet-18 on {device}", "ms", sides, ROUNDS)


if __name__ == "__main__":
    main()
