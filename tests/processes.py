"""Watching real processes and servers."""

import contextlib
import socket
import time
import urllib.request
from pathlib import Path

import psutil

from tests.support import finish


def status_of(result, mlflow):
    return mlflow.get_run(result["mlflow_run_id"]).info.status


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def hanging_processes():
    wait_for(Path("pids").exists)
    return [int(pid) for pid in Path("pids").read_text().split()]


def assert_gone(pids):
    def alive(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    wait_for(lambda: not any(map(alive, pids)))


def kill_with_children(process):
    for each in [*psutil.Process(process.pid).children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    finish(process)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def fetch(url):
    """None while nothing answers."""
    with contextlib.suppress(OSError):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60).read()
