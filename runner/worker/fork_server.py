"""The warm parent: it imports the libraries once, computes nothing, and forks a fresh worker for each request."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import socket
import sys
import traceback
import weakref
from pathlib import Path
from typing import NoReturn

from runner.host import gc_tuning
from runner.host.imports import resolve
from runner.worker.main import main

PRELOADED = ("runner.worker.execute", "timm", "numpy.ma", "runner.devices.onnxruntime", "runner.export.fx2onnx")
LONGEST_MESSAGE = 1 << 16


def serve(control_fd: int, preload: list[str], import_paths: list[str]) -> None:
    """Says "ready". For each request the child then sends its pid, and the parent how the child ended."""
    sys.path[:0] = import_paths
    gc_tuning.own_process()
    with gc_tuning.uncollected():
        for module in (*PRELOADED, *preload):
            importlib.import_module(module)
        resolve("runner.tasks.classification.classes_of_head")(1000)  # ImageNet's labels are slow to read
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False  # or each child would unregister torch's operators as it exits
    if not _forks_safely():
        return
    gc.freeze()  # or each child's first collection would copy the whole heap
    with socket.socket(fileno=control_fd) as control, contextlib.suppress(ConnectionError):
        control.send(b"ready")
        while True:
            request, fds, _, _ = socket.recv_fds(control, LONGEST_MESSAGE, 5)
            if not request:  # the supervisor is gone
                return
            pid = os.fork()
            if pid == 0:
                _work(control, request.decode(), fds)
            for fd in fds:
                os.close(fd)
            control.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _forks_safely() -> bool:
    """A lock that another thread holds would stay locked in the child.

    The imports start only OpenBLAS's threads, and those stop themselves at the first fork.
    """
    pid = os.fork()
    if pid == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return len(list(Path("/proc/self/task").iterdir())) == 1


def _work(control: socket.socket, task: str, fds: list[int]) -> NoReturn:
    status = 1
    try:
        os.setsid()
        control.send(b"%d" % os.getpid())
        control.close()
        stdout, stderr, events, job, _parent_pipe = fds
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        main(events, task, job)
        atexit._run_exitfuncs()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # tearing torch down takes longer than a small job
