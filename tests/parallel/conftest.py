import multiprocessing
import os

import pytest

from runner.protocol.events import Reporter
from runner.worker.main import run_to_verdict


class Forked:
    """A rank as a fork of the tests' process, which has imported all that it needs."""

    def __init__(self, job, task):
        arguments = job, Reporter(lambda event: None), task
        self._process = multiprocessing.get_context("fork").Process(target=run_to_verdict, args=arguments)
        self._process.start()
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def has_ended(self, within=0):
        self._process.join(within)
        return self.returncode is not None

    def wait(self):
        self._process.join()

    def send_signal(self, number):
        os.kill(self._process.pid, number)


@pytest.fixture
def forked(monkeypatch):
    monkeypatch.setattr("runner.devices.parallel.ranks.start_child", Forked)
    yield
    assert multiprocessing.active_children() == []
