"""The compile cache: what must hit, what must miss, and what it survives."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import runner
from runner.executables.cache import Cache
from tests.plugins.tiny import classifier
from tests.support import custom, matches, passes, run_job

JOB = (*custom("convnet"), "mode=train", "mode.steps=3")
MODEL = """
import os, torch, helper

class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient * float(os.environ.get("BACKWARD", 1)))

class Net(torch.nn.Linear):
    def forward(self, x):
        return Reverse.apply(helper.squash(super().forward(x))) * float(os.environ.get("FORWARD", 1)) + self.table

def make():
    net = Net(4, 3)
    net.table = torch.arange(3.0) * float(os.environ.get("TABLE", 1))
    return net
"""


def entries():
    return sorted(Path("cache/compiled").glob("*.program"))


@pytest.mark.slow
def test_a_hit_does_no_tracing_and_takes_new_weights_and_rates(monkeypatch):
    cold = matches(*JOB)
    others = ("seed=5", "optimizer.lr=0.02", "optimizer.warmup=0.4")
    uncached = matches(*JOB, *others, "cache_dir=null")
    monkeypatch.setattr("runner.export.fx2onnx.export", None)
    warm, other = matches(*JOB), matches(*JOB, *others, "device.threads=2")
    assert [each.cache_hit for each in (cold, uncached, warm, other)] == [False, False, True, True]
    assert (warm.losses, len(entries())) == (cold.losses, 3)
    assert [other.checks[name].passed for name in ("layers", "update")] == [True, True]
    assert other.losses == pytest.approx(uncached.losses, rel=1e-5)


@pytest.mark.slow
def test_whatever_shapes_the_program_misses(monkeypatch):
    changes = ["seed=0", "batch_size=4", "mode=infer", "optimizer=adamw", "optimizer.momentum=0.5"]
    changes += ["optimizer.max_grad_norm=1", "mode.exporter=legacy", "mode.global_batch_size=16", "model.num_classes=4"]
    assert [change for change in changes if matches(*JOB, change).cache_hit] == []
    for version in ("torch.__version__", "onnxruntime.__version__", "runner.executables.model_exec.__version__"):
        monkeypatch.setattr(version, "99.0.0")
        assert not matches(*JOB).cache_hit


@pytest.mark.slow
def test_an_edit_of_a_model_or_its_helper_or_what_it_reads_misses(monkeypatch):
    def hits():
        for name in ("edited", "helper"):
            sys.modules.pop(name, None)
        job = ("model=custom", "model.factory=edited.make", "model.input_shape=[4]", "mode=train", "mode.steps=2")
        return matches(*job, "mode.gradients=false").cache_hit  # its backward pass is not its slope

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("edited.py").write_text(MODEL)
    Path("helper.py").write_text("def squash(x): return x.tanh()")
    monkeypatch.syspath_prepend(Path.cwd())
    assert [hits(), hits()] == [False, True]
    Path("helper.py").write_text("def squash(x): return x.sin()")
    assert not hits()
    Path("edited.py").write_text("# A profile's lines move.\n" + MODEL)
    assert not hits()
    for variable in ("FORWARD", "BACKWARD", "TABLE"):
        monkeypatch.setenv(variable, "2")
        assert [hits(), hits()] == [False, True]


def test_two_factories_that_differ_only_while_traced_have_their_own_verdicts():
    jobs = [(*custom(factory), "mode.layers=false") for factory in ("plain_when_traced", "other_when_traced")]
    assert [run_job(*job).verdict for job in (*jobs, *jobs)] == ["passed", "failed"] * 2


PLUG_IN = """
from runner.devices.onnxruntime import OnnxRuntime

class First(OnnxRuntime):
    run_time_keys = ()

class Second(First):
    pass
"""


def test_another_class_an_edit_of_an_installed_one_a_variable_or_a_file_among_the_options_misses(monkeypatch):
    def hits(*keys):
        job = ("model=linear", "mode=compile", "device._target_=installed.First", "device.options.tuning=tuning.txt")
        return passes(*job, *keys).cache_hit

    Path("site-packages").mkdir()
    Path("site-packages/installed.py").write_text(PLUG_IN)
    Path("tuning.txt").write_text("1")
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    assert [hits(), hits()] == [False, True]
    assert not hits("device._target_=installed.Second")
    assert not hits("device.env.TUNING=2")
    for file in ("tuning.txt", "site-packages/installed.py"):
        Path(file).write_text("2")
        assert not hits(), file


def test_a_program_that_the_device_cannot_save_costs_a_warning(monkeypatch):
    monkeypatch.setattr("runner.devices.onnxruntime.executable.OnnxExecutable.save", lambda *_, **__: 1 / 0)
    assert "is not cached" in matches(*JOB).warnings[0]
    assert entries() == []


@pytest.mark.parametrize("damage", [lambda content: content[:500], lambda content: content.replace(b"Relu", b"Tanh")])
def test_a_damaged_entry_is_rebuilt(damage):
    matches(*JOB)
    for entry in entries():
        entry.write_bytes(damage(entry.read_bytes()))
    rebuilt = matches(*JOB)
    assert rebuilt.cache_hit is False
    assert "compiled anew" in rebuilt.warnings[0]
    assert matches(*JOB).cache_hit is True


def test_it_keeps_what_was_used_last_and_clears_what_a_kill_left():
    def hits(batch_size):
        return run_job(
            "model=linear", f"batch_size={batch_size}", f"cache_limit_gb={limit}", "mode.layers=false"
        ).cache_hit

    limit = 1
    hits(1)
    limit = 2.5 * entries()[0].stat().st_size / 1e9
    for name, age in ((".abandoned", 7200), (".being_written", 0)):
        (partial := Path("cache/compiled", name)).mkdir()
        os.utime(partial, (partial.stat().st_mtime - age,) * 2)
    assert [hits(size) for size in (2, 1, 3, 1, 2)] == [False, True, False, True, False]
    assert (len(entries()), [path.name for path in Path("cache/compiled").glob(".*")]) == (2, [".being_written"])


def test_a_cache_that_cannot_be_written_costs_a_warning():
    Path("cache").write_text("a file")
    assert "cannot be written" in matches(*JOB).warnings[0]


def test_jobs_that_store_load_and_evict_at_once_never_see_a_part(caplog):
    made = runner.compile(*classifier(), device="onnxruntime")
    Cache(Path("cache"), 1).store("first", made._executable)
    cache = Cache(Path("cache"), 1.5 * entries()[0].stat().st_size / 1e9)

    def job(number):
        Path(str(number)).mkdir()
        cache.store(f"key{number % 2}", made._executable)
        return cache.load(f"key{number % 2}", made._device, made._step, Path(str(number)))

    with ThreadPoolExecutor(4) as pool:
        assert any(list(pool.map(job, range(40))))
    assert "cache" not in caplog.text
    assert len(entries()) <= 1
