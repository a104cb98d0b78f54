"""Twenty faults at seeded random places in real models. `make test-locate` runs it; it takes about ten minutes."""

import pytest

from tests.locate.test_locate import locate_a_random_fault, reproduce

MODELS = [
    ("model=resnet18", "model.pretrained=false"),
    ("model=timm", "model.name=vit_tiny_patch16_224", "model.pretrained=false"),
    ("model=bert_tiny", "model.sequence_length=32"),
]


@pytest.mark.parametrize("trial", range(20))
def test_a_planted_fault_is_named_and_reproduced(trial):
    folder = locate_a_random_fault(MODELS[trial % len(MODELS)], trial)
    failing, mended = reproduce(folder), reproduce(folder, "device.fault=null")
    assert (failing.returncode, mended.returncode) == (1, 0), (failing.stdout, mended.stdout)
