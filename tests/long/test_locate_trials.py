"""Twenty faults at seeded random places in real models. `make test-locate` runs it; it takes about seven minutes."""

import random

import pytest
import torch

from runner.protocol.events import Reporter
from runner.workload import prepare
from tests.plugins.planted import PHASES
from tests.support import plan, run_job
from tests.test_locate import planted, reproduce

MODELS = [
    ("model=resnet18", "model.pretrained=false"),
    ("model=timm", "model.name=vit_tiny_patch16_224", "model.pretrained=false"),
    ("model=bert_tiny", "model.sequence_length=32"),
]


def leaves(job, *, with_parameters):
    """Those that the model calls, and that a gradient reaches."""
    step = prepare(plan(*job).job, Reporter(lambda event: None)).step.copy()
    called = []
    for name, module in step.model.named_modules():
        if not list(module.children()) and (list(module.parameters()) or not with_parameters):
            module.register_forward_hook(lambda module, inputs, y, name=name: called.append((name, y.requires_grad)))
    with torch.enable_grad():
        step.module(**step.sample)
    return sorted({name for name, differentiated in called if differentiated})


@pytest.mark.parametrize("trial", range(20))
def test_a_planted_fault_is_named_and_reproduced(trial):
    fault = list(PHASES)[trial % len(PHASES)]
    job = (*MODELS[trial % len(MODELS)], "batch_size=2", "mode=train", "mode.steps=1", "mode.checkpoint_every=0")
    module = random.Random(trial).choice(leaves(job, with_parameters=fault == "update"))
    result = run_job(*job, "locate=true", *planted(module, fault))
    assert result.located, (module, fault, result.message)
    print(job[:2], module, fault, result.metrics["locate_compiles"], "compiles")
    assert (result.located.module, result.located.phase) == (module, PHASES[fault]), result.located.message
    failing, mended = reproduce(result.folder), reproduce(result.folder, "device.fault=null")
    assert (failing.returncode, mended.returncode) == (1, 0), (failing.stdout, mended.stdout)
