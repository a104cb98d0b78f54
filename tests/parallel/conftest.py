import multiprocessing
import os

import pytest

from runner.protocol.events import Reporter
from runner.worker.main import run_to_verdict

# The tests' own process cannot be forked once autograd or OpenMP has started threads in it.
CONTEXT = multiprocessing.get_context("forkserver")
SLOW_TO_IMPORT = [
    "runner.worker.execute",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
]


def serve(job, task):
    run_to_verdict(job, Reporter(lambda event: None), task)


class Forked:
    """A rank as a fork of a process that has imported all that it needs."""

    def __init__(self, job, task):
        self._process = CONTEXT.Process(target=serve, args=(job, task))
        self._process.start()
        self.kill, self.wait = self._process.kill, self._process.join

    @property
    def returncode(self):
        return self._process.exitcode

    def has_ended(self, within=0):
        self._process.join(within)
        return self.returncode is not None

    def send_signal(self, number):
        os.kill(self._process.pid, number)


@pytest.fixture
def forked(monkeypatch):
    CONTEXT.set_forkserver_preload(SLOW_TO_IMPORT)
    monkeypatch.setattr("runner.devices.parallel.ranks.start_child", Forked)
    yield
    assert multiprocessing.active_children() == []
