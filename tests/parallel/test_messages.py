"""What a job and its ranks send each other, where they listen, and who may join."""

import contextlib
import os
import pickle
import socket
from multiprocessing import Pipe
from pathlib import Path

import pytest
import safetensors
import torch

from runner.devices.parallel import meeting, messages
from runner.devices.pytorch.places import HOST
from runner.protocol.job import Mode
from tests.processes import free_port


def test_a_message_arrives_as_it_was_sent():
    weight = torch.randn(3, 2, requires_grad=True)
    tensors = {"weight": weight, "tied": weight, "view": weight.T, "count": torch.tensor(7), "empty": torch.zeros(0, 2)}
    tensors |= {"mask": weight > 0, "half": weight.bfloat16(), "complex": torch.randn(2, dtype=torch.complex64)}
    one, other = Pipe()
    for content in (tensors, {}):
        messages.send(one, messages.encode({"rate": 0.1}, content))
        fields, received = messages.receive(other)
        assert (fields, list(received)) == ({"rate": 0.1}, list(content))
        torch.testing.assert_close(received, content, rtol=0, atol=0)


class Touching:
    def __reduce__(self):
        return Path("touched").touch, ()


def test_a_pickle_is_refused_and_not_run():
    one, other = Pipe()
    messages.send(one, (b"[{}, []]", pickle.dumps(Touching())))
    with pytest.raises(safetensors.SafetensorError):
        messages.receive(other)
    assert not Path("touched").exists()


@pytest.mark.parametrize("nodes", [1, 2])
def test_ranks_on_one_machine_listen_only_on_its_loopback(monkeypatch, nodes):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("torch.distributed.init_process_group", lambda *_, **__: None)
    mode = Mode("train", nodes=nodes, rendezvous=f"127.0.0.1:{free_port()}" if nodes > 1 else None)
    meeting.form_group(mode, 0, None, HOST, 1)
    assert [os.environ[f"{library}_SOCKET_IFNAME"] for library in ("GLOO", "NCCL")] == [meeting.LOOPBACK] * 2


def test_a_process_that_has_not_read_the_store_is_no_rank(tmp_path):
    with contextlib.closing(meeting.Reception(mode := Mode("train"), tmp_path)) as reception:
        address = reception._listener.getsockname()
        assert address[0] == "127.0.0.1"
        with socket.create_connection(address) as stranger:
            stranger.sendall(meeting.GREETING.pack(0, b"a guess"))
            rank, _ = meeting.connect(mode, 0, tmp_path)
            [admitted] = reception.admit(5, lambda: None)
            admitted.send_bytes(b"an order")
            assert (rank.recv_bytes(), stranger.recv(1)) == (b"an order", b"")
