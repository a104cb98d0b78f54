import contextlib
import functools
import gzip
import hashlib
import http.server
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.datasets import mnist
from runner.datasets.idx import read_idx
from runner.errors import InvalidInput
from tests.support import idx, passes, run_job, write_digits

INFER = ("model=linear", "data=mnist", "device=cpu", "batch_size=32")
IMAGES, LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def first_batch(*overrides):
    data = passes(*INFER, *overrides).provenance["data"]
    return data["examples"], data["first_batch_sha256"]


def test_every_layout_gives_the_same_data(monkeypatch):
    write_digits("plain")
    write_digits("torchvision/MNIST/raw", "{}.gz", gzip.compress)
    write_digits("unpacked by a browser", "{}.gz")
    expected = first_batch("data.path=plain")
    assert expected[0] == 70
    assert first_batch("data.path=torchvision") == expected
    monkeypatch.setenv("MNIST_DATASET_LOCATION", "unpacked by a browser")
    assert first_batch() == expected


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (IMAGES, lambda content: content[:-1], "shorter than its shape"),
        (IMAGES, lambda content: content + b"x", "longer than its shape"),
        (IMAGES, lambda content: gzip.compress(content)[:-20], "cannot read"),
        (IMAGES, lambda content: b"<html>", "not an IDX file"),
        (IMAGES, lambda content: content[:4] + b"\xff" * 12, "claims the shape"),
        (IMAGES, lambda content: idx(np.zeros((70, 8, 8))), "the model takes inputs of shape [784]"),
        (LABELS, lambda content: idx(np.zeros(69)), "has 69 labels"),
        (LABELS, lambda content: idx(np.full(70, 26)), "no digit"),
    ],
)
def test_a_damaged_file_is_named(name, damage, message):
    write_digits("digits")
    Path("digits", name).write_bytes(damage(Path("digits", name).read_bytes()))
    result = run_job(*INFER, "data.path=digits")
    assert (result.verdict, result.stage) == ("invalid", "data")
    assert name in result.message
    assert message in result.message


@settings(max_examples=200)
@given(st.sampled_from([bytes, gzip.compress]), st.integers(0, 40), st.integers(0, 3), st.binary(max_size=4))
def test_any_bytes_give_data_or_a_clear_error(pack, at, removed, inserted):
    whole = pack(idx(np.arange(12).reshape(2, 2, 3)))
    Path("file").write_bytes(whole[:at] + inserted + whole[at + removed :])
    with contextlib.suppress(InvalidInput):
        assert read_idx(Path("file"), 3).ndim == 3


def test_a_download_is_verified_and_kept(monkeypatch, tmp_path):
    write_digits("served", "{}.gz", gzip.compress)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(mnist, "MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert "published checksum" in run_job(*INFER).message
        assert not Path("cache").exists()

        for file in Path("served").iterdir():
            monkeypatch.setitem(mnist.MD5, file.stem, hashlib.md5(file.read_bytes()).hexdigest())
        downloaded = first_batch()
        server.shutdown()
    assert first_batch() == downloaded == first_batch("data.path=served")
    assert "Name a folder of MNIST's files with data.path" in run_job(*INFER, "mode=train").message
