"""What each side may import. A vendor's environment has none of the supervisor's packages, nor ONNX."""

import ast
import functools
import sys

import pytest

from tests.support import ROOT

SUPERVISOR_ONLY = ("runner.__main__", "runner.cli", "runner.supervisor", "runner.sweep", "runner.reports")
ONNX_ONLY = ("runner.export", "runner.devices.onnxruntime")
API_ONLY = ("runner.api", "runner.device_options", "runner.torch_settings")
WORKER_PACKAGES = {"torch", "numpy", "safetensors", "PIL", "timm", "huggingface_hub", "tokenizers"}


def modules():
    for folder, prefix in (("runner", ()), ("models", ("runner",)), ("datasets", ("runner",))):
        for path in (ROOT / folder).rglob("*.py"):
            yield ".".join([*prefix, *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__"), path


MODULES = dict(modules())


@functools.cache
def imports_of(name):
    found = set()
    tree = ast.parse(MODULES[name].read_text())
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = f"{name.rpartition('.')[0]}.{node.module}" if node.level else node.module
            found |= {f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base for alias in node.names}
    return found


def reachable(names):
    pending, seen = list(names), set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += imports_of(name) if name in MODULES else []
    return seen


def packages(names):
    return {name.partition(".")[0] for name in reachable(names)} - sys.stdlib_module_names - {"runner"}


def test_a_vendors_worker_needs_only_the_documented_packages():
    worker = [name for name in MODULES if not name.startswith(SUPERVISOR_ONLY + ONNX_ONLY + API_ONLY)]
    assert packages(worker) == WORKER_PACKAGES


def test_the_onnx_path_adds_only_onnx():
    assert packages(name for name in MODULES if name.startswith(ONNX_ONLY)) - WORKER_PACKAGES == {"onnx", "onnxruntime"}


def test_the_supervisor_never_imports_torch():
    assert not packages(name for name in MODULES if name.startswith(SUPERVISOR_ONLY)) & {"torch", "timm", "onnx"}


@pytest.mark.parametrize("layer", ["runner.modes", "runner.checks"])
def test_modes_and_checks_know_no_device_but_the_reference(layer):
    reached = reachable(name for name in MODULES if name.startswith(layer))
    assert {name for name in reached if name.startswith("runner.devices.")} == {
        "runner.devices.base",
        "runner.devices.eager",
        "runner.devices.eager_profile",
    }


def test_imports_point_one_way():
    assert [name for name in MODULES if name in reachable(imports_of(name))] == []
