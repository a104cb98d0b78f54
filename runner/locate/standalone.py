"""The text of run.py, the script of a reproducer that does not need `runner`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from runner.devices.pytorch import Torch, backends
from runner.devices.pytorch.places import AUTOCAST

HEAD = """
import sys
from pathlib import Path

HERE = Path(__file__).parent
"""
IS_WRONG = """
def is_wrong(name, actual, expected):
    if actual.shape != expected.shape:
        print(f"{name}: shape {list(actual.shape)}, expected {list(expected.shape)}")
        return True
    difference, size = abs(actual - expected), abs(expected)
    difference[actual == expected] = size[size == float("inf")] = 0
    l2 = float((difference**2).sum() / ((size**2).sum() + 1e-60)) ** 0.5
    element = float((difference / (size + (size**2).sum() / (size.sum() + 1e-30) + 1e-30)).max())
    print(f"{name}: relative L2 error {l2:.3g} (limit {L2_LIMIT}), worst element {element:.3g} (limit {ELEMENT_LIMIT})")
    return not (l2 <= L2_LIMIT and element <= ELEMENT_LIMIT)
"""
GRAPH_MAIN = """
import numpy as np

outputs = run(str(HERE / "model.onnx"), dict(np.load(HERE / "inputs.npz")))
wrong = [
    is_wrong(name, np.array(outputs[name], float, ndmin=1), np.array(expected, float, ndmin=1))
    for name, expected in np.load(HERE / "expected.npz").items()
]
"""
TORCH_MAIN = """
def results(function, place, dtype, autocast=None):
    data = torch.load(HERE / "inputs.pt")
    inputs = [x.to(place) if torch.is_tensor(x) else x for x in data["inputs"]]
    inputs = [x.to(dtype) if getattr(x, "dtype", None) == torch.float32 else x for x in inputs]
    leaves = {f"gradient {n}": x.requires_grad_() for n, x in enumerate(inputs) if data["differentiated"][n]}
    arguments = [x.clone() if torch.is_tensor(x) else x for x in inputs]
    for x, axes in zip(arguments, data["varied_axes"]):  # the model had been given other lengths there
        for axis in axes:
            torch._dynamo.maybe_mark_dynamic(x, axis)
    with torch.autocast(place, autocast) if autocast else contextlib.nullcontext():
        outputs = function(*arguments)
    terms = [(y * g.to(place)).sum() for y, g in zip(outputs, data["incoming"]) if g is not None and y.requires_grad]
    if terms:
        sum(terms[1:], terms[0]).backward()
    found = {f"output {n}": y for n, y in enumerate(outputs)}
    found.update({name: x.grad for name, x in leaves.items() if x.grad is not None})
    return {name: torch.atleast_1d(x.detach().cpu().double()) for name, x in found.items()}


actual = results(compiled(forward), PLACE, torch.float32, AUTOCAST)
eager, exact = (results(forward, "cpu", dtype) for dtype in (torch.float32, torch.float64))
# A tensor that eager float32 gets wrong too is only rounding noise.
judged = {name: x for name, x in exact.items() if not (eager[name] - x).norm() > L2_LIMIT / 4 * x.norm()}
wrong = [is_wrong(name, actual.get(name, torch.zeros_like(x)), x) for name, x in judged.items()]
"""


def write_script(folder: Path, set_up: str, main: str, limits: tuple[float, float]) -> None:
    l2, element = (f"{min(limit, 1e30):.3g}" for limit in limits)
    head = f"{HEAD}L2_LIMIT, ELEMENT_LIMIT = {l2}, {element}"
    end = 'print("FAILS" if any(wrong) else "No fault")\nsys.exit(any(wrong))'
    text = "\n\n\n".join(part.strip() for part in (head, set_up, IS_WRONG, f"{main}{end}"))
    (folder / "run.py").write_text(text + "\n", encoding="utf-8")


def torch_set_up(device: Torch, options: dict[str, Any]) -> str:
    """Defines PLACE, AUTOCAST and `compiled`, and the names that FX's code may use."""
    lines = [
        "import contextlib, math, operator, os",
        "from math import inf, nan",
        "",
        'os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # a backend may import ONNX Runtime or OpenVINO',
        'sys.modules["openvino_telemetry"] = None',
        'os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"  # or a mended compiler would not be asked',
        "import torch",
        "from torch import device",
    ]
    module, _, attribute = (device.compiler or "").replace(":", ".").rpartition(".")
    if modules := [name for name in (*device.imports, module) if name]:
        lines += ["", 'sys.path.append(".")', *(f"import {name}" for name in modules)]
    if device.place.type == "lazy":
        lines += ["import torch._lazy.ts_backend", "", "torch._lazy.ts_backend.init()"]
    lines += ["", 'torch.set_float32_matmul_precision("highest")']
    if device.place.type == "cuda":
        tf32 = device.arithmetic == "tf32"
        lines += [f"torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = {tf32}"]
    backend = f"{module}.{attribute}" if module else repr(attribute)
    options = backends.backend_options(attribute, options)
    tuning = f"mode={device.mode!r}" if device.mode else f"options={options or None}"
    call = f"torch.compile(function, backend={backend}, dynamic={bool(device.dynamic)}, {tuning})"
    lines += ["", f"PLACE, AUTOCAST = {device.place.type!r}, {AUTOCAST.get(device.arithmetic)}", "", ""]
    return "\n".join([*lines, "def compiled(function):", f"    return {call if device.compiler else 'function'}", ""])
