"""Files of weights as training scripts save them, and those that we save."""

import argparse
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

from runner.errors import InvalidInput
from runner.storage.weights import fingerprint, read_weights, save_weights
from tests.plugins import networks
from tests.support import custom, passes, run_job

JOB = (*custom("convnet"), "device=cpu", "mode.steps=1", "model.checkpoint=last.pt")


class Payload:
    def __reduce__(self):
        return open, ("executed", "w")


def prefixed(prefix, state):
    return {prefix + name: x for name, x in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"epoch": 3, "state_dict": state, "args": argparse.Namespace(lr=0.1), "metric": 0.7},
        lambda state: {"state_dict": prefixed("model.", state), "hyper_parameters": {"folder": Path("data")}},
        lambda state: {"model": prefixed("module._orig_mod.", state), "optimizer": {"state": {0: {"step": 1}}}},
        lambda state: prefixed("_orig_mod.", state),
        lambda state: {name.replace("block.", "block._orig_mod."): x for name, x in state.items()},
        lambda state: {"module": prefixed("net.backbone.", state), "callback": Payload()},
    ],
)
def test_what_surrounds_the_weights_is_passed_over_and_never_run(wrap):
    torch.save(wrap(state := networks.convnet().state_dict()), "last.pt")
    result = passes(*JOB)
    assert (result.provenance["weights"]["sha256"], result.warnings) == (fingerprint(state), [])
    assert not Path("executed").exists()


def test_a_model_with_a_compiled_part_takes_plain_weights():
    save_weights(file := Path("weights.safetensors"), plain := networks.convnet())
    model = networks.convnet()
    model.block = torch.compile(model.block, backend="eager")
    read_weights(file).load_into(model)
    assert torch.equal(model.block._orig_mod[0].weight, plain.block[0].weight)


def test_averaged_weights_are_pointed_out_and_can_be_chosen():
    plain, averaged = (networks.convnet().state_dict() for _ in range(2))
    torch.save({"state_dict": plain, "state_dict_ema": averaged}, "last.pt")
    default, chosen = passes(*JOB), passes(*JOB, "model.checkpoint_key=state_dict_ema")
    assert [each.provenance["weights"]["sha256"] for each in (default, chosen)] == [
        *map(fingerprint, (plain, averaged))
    ]
    assert "state_dict_ema; model.checkpoint_key chooses" in default.warnings[0]
    assert chosen.warnings == []
    assert "Did you mean state_dict_ema" in run_job(*JOB, "model.checkpoint_key=statedict_ema").message
    assert "name that with model.checkpoint" in run_job(*JOB[:-1], "model.checkpoint_key=state_dict").message


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (networks.convnet(), "holds a pickled object, so save its state_dict"),
        ({"teacher": {"x": torch.ones(1)}, "student": {"x": torch.ones(1)}}, "student, teacher; choose with"),
    ],
)
def test_a_refusal_names_the_cause(content, message):
    torch.save(content, "last.pt")
    with pytest.raises(InvalidInput, match=message):
        read_weights(Path("last.pt"))


def test_damaged_weights_are_refused():
    save_weights(file := Path("weights.safetensors"), networks.convnet())
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    assert safetensors.torch.load_file(file)
    with pytest.raises(InvalidInput, match="damaged"):
        read_weights(file)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_the_umask_decides_who_may_read_what_a_job_writes(umask, mode):
    before = os.umask(umask)
    try:
        folder = passes("model=linear", "mode=train", "mode.repeat_batch=false", "mode.save_executable=true").folder
        save_weights(folder / "weights.safetensors", networks.convnet())
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in folder.rglob("*") if file.is_file()} == {mode}
