"""`device=torch`: any device type and any compiler, with command-line keys alone."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from runner.devices.pytorch import places
from runner.locate.operators import minimized
from tests.support import ROOT, command, matches, passes, read_result, run_job

BACKENDS = "tests.plugins.backends"
WAVES = ("model=custom", f"model.factory={BACKENDS}.model", "model.input_shape=[4]", "mode.steps=1")


def backend(name):
    return "device=torch", f"device.compiler={BACKENDS}.{name}"


def standalone(folder, edit=str):
    """Runs the script where `runner` cannot be imported."""
    script = Path(folder, "repro/standalone/run.py")
    assert not re.search(r"\brunner\b", script.read_text())
    assert str(ROOT) not in "".join(file.read_text(errors="replace") for file in script.parent.iterdir())
    text, script = script.read_text(), script.with_name("edited.py")
    script.write_text("import sys; sys.modules['runner'] = None\n" + edit(text))
    return subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )


@pytest.mark.parametrize("key", ["device.type=lazy", "device.compiler=aot_eager"])
@pytest.mark.slow
def test_torchs_own_device_and_compiler_conform(key):
    checks = matches("device=torch", key, "mode=conformance").checks
    lacking = {name for name, check in checks.items() if not check.passed}
    assert lacking == {"randomness_switch", "replicas", "device_iterations", "executables"}


def test_a_device_that_is_neither_cpu_nor_cuda_passes_the_checks():
    result = matches("device=torch", "device.type=lazy", *WAVES, "mode=train", "mode.steps=3")
    assert (result.checks["layers"].passed, result.provenance["accelerator"]) == (True, "lazy")


def test_only_eager_float32_on_the_cpu_is_the_reference(monkeypatch):
    assert passes("device=torch", *WAVES).evidence == "ran"
    matches("device=torch", "device.compiler=eager", *WAVES)
    Path("own_compile.py").write_text(
        "from runner.devices.eager import Eager\n"
        "class Own(Eager):\n"
        "    def compile(self, step, folder):\n"
        "        step.model.register_forward_hook(lambda module, x, y: y * 2)\n"
        "        return super().compile(step, folder)\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    assert run_job("device=cpu", "device._target_=own_compile.Own", *WAVES).verdict == "failed"


@pytest.mark.parametrize(
    ("keys", "verdict", "message"),
    [
        ("device.type=abacus", "invalid", "device.imports"),
        ("device.type=xpu", "unavailable", "there is no xpu device 0"),
        ("device.type=hpu", "unavailable", "hpu"),
        ("device.compiler=inducter", "invalid", "Did you mean inductor"),
        ("device.compiler=os.sep", "invalid", "is not a function"),
        ("device.imports=absent_module", "invalid", "there is no module absent_module"),
        ("device.type=lazy device.precision=bf16", "invalid", "not one of this device's: fp32"),
    ],
)
def test_a_wrong_key_is_named(keys, verdict, message):
    result = run_job("device=torch", *keys.split(), *WAVES)
    assert (result.verdict, message in result.message) == (verdict, True), result.message


@pytest.mark.parametrize(("types", "precisions"), [(None, ["fp32"]), ([torch.float16], ["fp32", "fp16"])])
def test_a_private_use_backend_has_only_the_autocast_that_it_declares(monkeypatch, types, precisions):
    module = SimpleNamespace(get_amp_supported_dtype=lambda: types) if types else SimpleNamespace()
    monkeypatch.setattr(torch, "privateuseone", module, raising=False)
    place = torch.device("privateuseone", 0)
    assert places.precisions(place) == precisions
    with places.autocast(place, None):
        assert not torch.is_autocast_enabled("privateuseone")


def static_gradients(graph, inputs):
    """As CUDA graphs do, each backward pass returns its gradients in the same memory."""

    def backward(graph, inputs):
        memory = {}

        def run(*arguments):
            gradients = enumerate(graph(*arguments))
            return [
                g if g is None else overwritten(memory.setdefault(n, g.contiguous().numpy()), g) for n, g in gradients
            ]

        return run

    def overwritten(array, gradient):
        return torch.from_numpy(array).copy_(gradient)

    return aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=backward)(graph, inputs)


def test_gradients_accumulate_though_the_compiler_reuses_their_memory():
    compiler = ("device=torch", f"device.compiler={__name__}.static_gradients")
    matches(*compiler, *WAVES, "mode=train", "batch_size=2", "mode.global_batch_size=4", "mode.layers=false")


def test_imports_register_a_compiler():
    result = run_job("device=torch", f"device.imports={BACKENDS}", "device.compiler=registered_wrong_tanh", *WAVES)
    assert (result.exit_code, result.provenance["compiler"]) == (1, "registered_wrong_tanh")


@pytest.mark.parametrize(
    ("fault", "mode", "operator"), [("wrong_tanh", "train", "tanh"), ("wrong_fusion", "infer", "sin + tanh")]
)
@pytest.mark.slow
def test_a_miscompiling_backend_is_located_and_reproduced_with_torch_alone(fault, mode, operator):
    result = run_job(*backend(fault), *WAVES, f"mode={mode}", "locate=true")
    located = result.located
    assert (located.module, located.operator, located.others, result.warnings) == ("1", operator, ["3"], [])
    assert re.search(r"backends.py:\d+\)$", located.message)
    failing = standalone(result.folder)
    assert (failing.returncode, failing.stdout.endswith("FAILS\n")) == (1, True), failing.stderr
    assert standalone(result.folder, lambda text: text.replace(f"{BACKENDS}.{fault}", "'eager'")).returncode == 0


@pytest.mark.slow
def test_a_compilers_error_names_the_cause_the_operator_and_the_module():
    result = run_job(*backend("lacks_tanh"), *WAVES, "locate=true")
    place = r"tanh in module '1' \(forward, .*backends.py:\d+\)"
    assert re.fullmatch(rf"\S+ cannot compile \S*{place}: NotImplementedError: no kernel", result.message)
    assert (result.stage, result.located.operator, result.located.others) == ("compile", "tanh", ["3"])


@pytest.mark.slow
def test_a_compiler_that_aborts_is_located():
    job = (*backend("aborts"), *WAVES, "tracking=false", "hydra.run.dir=out")
    done = command(*job, "locate=true")
    result = read_result()
    assert (done.returncode, result["verdict"], result["stage"], result["warnings"]) == (4, "crashed", "compile", [])
    assert [result["located"][key] for key in ("module", "operator", "others")] == ["1", "tanh", ["3"]]
    assert "SIGABRT" in result["located"]["message"]
    assert standalone("out").returncode == -6


@pytest.mark.slow
def test_a_worker_that_dies_while_it_locates_keeps_its_verdict():
    command(*backend("fails_and_then_aborts"), *WAVES, "tracking=false", "hydra.run.dir=out", "locate=true")
    result = read_result()
    assert (result["verdict"], result["stage"], result["crash"]) == ("error", "compile", None)
    assert result["message"].endswith("NotImplementedError: no kernel")
    assert result["warnings"][-1].startswith("Locating stopped: the worker was killed by SIGABRT")


@pytest.mark.parametrize("needed", [{5}, {0, 99}, {10, 11, 12, 40}])
def test_delta_debugging_finds_exactly_the_items_that_fail_together(needed):
    assert minimized(list(range(100)), needed.issubset) == sorted(needed)
