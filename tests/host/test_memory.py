"""Copies share memory or wait in files, which must change no result."""

import mmap
import resource
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from torch import nn

import runner
from runner.host import memory
from runner.step import Step
from tests.checks.support import blamed, planted
from tests.plugins.faulty import Faulty
from tests.support import TINY_RESNET, matches, run_job

TRAIN = (*TINY_RESNET, "mode=train", "mode.steps=3", "optimizer=adamw", "model.args.drop_rate=0.1")
is_shared = torch._C._is_cow_tensor


@pytest.fixture
def make_everything_large(monkeypatch):
    def make():
        for name, value in {"SMALL_BYTES": 64, "LARGE_BYTES": 0, "SCARCE_SHARE": 0}.items():
            monkeypatch.setattr(memory, name, value)

    return make


def is_in_a_file(x):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= x.data_ptr() < end:
            return line.endswith("(deleted)")
    return False


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
def test_tensors_in_a_file_are_copies(dtype, make_everything_large):
    make_everything_large()
    x = torch.arange(3 * 5001).reshape(3, -1).to(dtype)
    given = {"plain": x, "transposed": x.T, "expanded": x[:1].expand(4, -1), "empty": x[:0], "number": x[1, 1]}
    expected = {name: each.clone() for name, each in given.items()}
    spilled = memory.keep(given)
    x.zero_()
    torch.testing.assert_close(spilled, expected, rtol=0, atol=0)
    assert [is_in_a_file(spilled[name]) for name in ("plain", "transposed", "number")] == [True, True, False]


def test_what_does_not_fit_on_the_disk_stays_in_memory(make_everything_large):
    make_everything_large()
    given = {name: torch.randn(4096) for name in "abc"}
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        spilled = memory.keep(given)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    torch.testing.assert_close(spilled, given, rtol=0, atol=0)
    assert [is_in_a_file(x) for x in spilled.values()] == [True, False, False]


@pytest.mark.parametrize(("free", "is_spilled"), [(2, True), (1.9, False)])
def test_a_file_leaves_as_much_room_as_it_takes(free, is_spilled, make_everything_large, monkeypatch):
    make_everything_large()
    x = torch.ones(4096)
    monkeypatch.setattr(memory.shutil, "disk_usage", lambda _: SimpleNamespace(free=free * 4 * 4096))
    assert is_in_a_file(memory.keep({"x": x})["x"]) == is_spilled


def test_zeros_and_known_tensors_take_no_memory_and_can_be_written():
    known = {"same": torch.rand(1 << 24), "other": torch.zeros(1 << 17)}
    given = {"same": known["same"].clone(), "zeros": torch.zeros(1 << 24), "other": torch.ones(1 << 17)}
    before = resident_bytes()
    kept = memory.keep(given, like=known)
    assert resident_bytes() - before < 1 << 24  # a quarter of one
    assert all(kept[name].equal(x) for name, x in given.items())
    for x in kept.values():
        x.add_(2)
    assert known["same"].equal(given["same"])
    assert kept["zeros"].unique().tolist() == [2]


WRITES = {
    "in place": lambda p: p.detach().mul_(2),
    "behind autograd's back": lambda p: p.data.mul_(2),
    "through NumPy": lambda p: p.detach().numpy().fill(2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("library", [None, "safetensors", "torch"])
def test_a_write_to_a_shared_weight_reaches_no_other_copy(write, library):
    model = nn.Linear(512, 512)
    if library == "torch":
        torch.save(model.state_dict(), "weights")
        model.load_state_dict(torch.load("weights"), assign=True)
    if library == "safetensors":
        safetensors.torch.save_file(model.state_dict(), "weights")
        model.load_state_dict(safetensors.torch.load_file("weights"), assign=True)
    expected = model.weight.detach().clone()
    one, other = (Step(model, {}).shared().module for _ in range(2))
    one(torch.ones(512)).sum().backward()
    assert is_shared(one.weight)
    WRITES[write](one.weight)
    assert not one.weight.equal(expected)
    assert other.weight.equal(expected)
    assert model.weight.equal(expected)


def test_a_device_that_spoils_its_shared_weights_does_not_spoil_the_reference():
    class Spoiling(Faulty):
        def compile(self, step, folder):
            assert is_shared(step.model.weight)
            step.model.weight.detach().numpy()[0] *= 2
            return super().compile(step, folder)

    checked = runner.check(model := nn.Linear(512, 512), torch.randn(4, 512), device=Spoiling)
    assert checked.checks["parity"].passed is False
    assert not is_shared(model.weight)  # the caller may hold its address


@pytest.mark.parametrize("keys", [(), ("mode.global_batch_size=8",), ("device=cpu", "device.precision=bf16")])
@pytest.mark.slow
def test_a_job_gives_the_same_result_from_files(keys, make_everything_large):
    in_memory = matches(*TRAIN, *keys)
    make_everything_large()
    from_files = matches(*TRAIN, *keys)
    assert (from_files.losses, from_files.checks) == (in_memory.losses, in_memory.checks)


@pytest.mark.slow
def test_a_fault_is_found_from_files(make_everything_large):
    make_everything_large()
    result = run_job(*TRAIN, *planted("optimizer: epsilon", "fc", "add_", "fp32"))
    assert blamed(result, "update") == {("fc", "update")}
