"""Real Triton kernels, under Triton's interpreter. Each case is a test as a user writes it, in a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, command, read_result

CASES = ROOT / "tests" / "long" / "kernels"


def environment(liger=None):
    folders = [ROOT, *([ROOT / ".venvs" / f"liger-{liger}"] if liger else [])]
    return {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(map(str, folders))}


def run_pytest(case, liger=None):
    arguments = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", f"{CASES}/{case}"]
    return subprocess.run(arguments, env=os.environ | environment(liger), capture_output=True, text=True, timeout=600)


def test_ligers_fused_loss_fails_in_the_release_with_the_fault():
    done = run_pytest("liger.py::test_fused_loss", "0.8.0")
    assert done.returncode == 1
    assert "assert <failed: parity: the gradient of x is off by" in done.stdout, done.stdout


def test_ligers_fused_loss_passes_in_the_release_that_mends_it():
    done = run_pytest("liger.py::test_fused_loss", "0.8.7")
    assert done.returncode == 0, done.stdout


def test_ligers_own_patch_of_a_llama_matches():
    job = ("model=hf", "model.name=llama", "model.shrink=true", "device=cpu", "mode=train", "mode.steps=2")
    small = ("batch_size=2", "model.sequence_length=8", "data=synthetic", "tracking=false", "hydra.run.dir=out")
    done = command(*job, *small, "model.transform=tests.long.kernels.liger.patch", **environment("0.8.7"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert read_result()["evidence"] == "matched"


@pytest.mark.parametrize(("case", "code", "text"), [("right", 0, "1 passed"), ("wrong_tail", 1, "the output is")])
def test_a_kernel_of_our_own(case, code, text):
    done = run_pytest(f"row_softmax.py::test_{case}")
    assert done.returncode == code, done.stdout
    assert text in done.stdout
