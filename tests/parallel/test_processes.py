"""With ranks that are new processes, as a user's are."""

import os
import subprocess
import sys

import psutil
import pytest

from runner.protocol.events import Reporter, SourceLoaded
from runner.worker.sources import SourceWatch
from tests.processes import wait_for
from tests.support import ROOT, plan

pytestmark = pytest.mark.slow

SCRIPT = """
import pathlib, runner, sys, time, torch
from torch.distributed.fsdp import fully_shard

class Net(torch.nn.Sequential):
    pass

def check(plan):
    net = Net(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
    optimizer = runner.Optimizer("sgd", lr=0.1)
    return runner.check(net, torch.randn(4, 4), device="cpu", optimizer=optimizer, replicas=2, parallel=plan)

print(check(lambda model, mesh: fully_shard(model, mesh=mesh)).evidence, torch.distributed.is_initialized(), flush=True)
check(lambda model, mesh: pathlib.Path("hanging").touch() or time.sleep(600))
"""


def test_a_scripts_own_module_and_plan_and_no_rank_outlives_the_script(tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=env, stdout=subprocess.PIPE, text=True) as script:
        try:
            assert script.stdout.readline() == "matched False\n"
            wait_for((tmp_path / "hanging").exists)
            ranks = psutil.Process(script.pid).children()
        finally:
            script.kill()
    assert len(ranks) == 2
    wait_for(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in ranks))


def test_a_resumed_sweep_knows_of_the_plans_file_though_only_the_ranks_import_it(tmp_path, monkeypatch):
    (file := tmp_path / "my_plan.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    events = []
    SourceWatch(
        plan("mode=train", "mode.replicas=2", "mode.parallel=my_plan.divide").job, Reporter(events.append)
    ).start()
    assert SourceLoaded(str(file)) in events
