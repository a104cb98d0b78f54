"""The state of a large model waits in files, which must change no result."""

import gc
import resource
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from runner.host import memory
from tests.checks.support import blamed, planted
from tests.support import TINY_RESNET, matches, run_job

TRAIN = (*TINY_RESNET, "mode=train", "mode.steps=3", "optimizer=adamw", "model.args.drop_rate=0.1")


@pytest.fixture
def make_everything_large(monkeypatch):
    models = []

    def make():
        monkeypatch.setattr(memory, "LARGE_BYTES", 0)
        models.append(torch.nn.Linear(64, 64))
        memory.spill_parameters(models[-1])

    yield make
    models.clear()
    gc.collect()  # or the files that are left would make later jobs count as large


def is_in_a_file(x):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= x.data_ptr() < end:
            return line.endswith("(deleted)")
    return False


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
def test_spilled_tensors_are_copies_that_survive_being_paged_out(dtype, make_everything_large):
    make_everything_large()
    x = torch.arange(3 * 5001).reshape(3, -1).to(dtype)
    given = {"plain": x, "transposed": x.T, "expanded": x[:1].expand(4, -1), "empty": x[:0], "number": x[1, 1]}
    expected = {name: each.clone() for name, each in given.items()}
    spilled = memory.spill(given.items(), copy=True)
    x.zero_()
    memory.page_out()
    torch.testing.assert_close(spilled, expected, rtol=0, atol=0)
    assert [is_in_a_file(spilled[name]) for name in ("plain", "transposed", "number")] == [True, True, False]
    assert memory.spill(spilled.items())["plain"].data_ptr() == spilled["plain"].data_ptr()


def test_what_does_not_fit_on_the_disk_stays_in_memory(make_everything_large):
    make_everything_large()
    given = {name: torch.randn(4096) for name in "abc"}
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        spilled = memory.spill(given.items())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    torch.testing.assert_close(spilled, given, rtol=0, atol=0)
    assert [is_in_a_file(x) for x in spilled.values()] == [True, False, False]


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


def test_spilled_tensors_leave_room_for_the_jobs_own_files(make_everything_large, monkeypatch):
    make_everything_large()
    model_bytes, x = 4 * 65 * 64, torch.ones(4096)
    monkeypatch.setattr(memory.shutil, "disk_usage", lambda _: SimpleNamespace(free=6 * model_bytes))
    monkeypatch.setattr(memory._room, "copies", 0)
    for copies, is_spilled in ((5, True), (6, False)):
        memory.keep_room(Path(tempfile.gettempdir()), copies)
        assert is_in_a_file(memory.spill([("x", x)])["x"]) == is_spilled
