"""What replicas send each other, and where they listen."""

import os
import pickle
from pathlib import Path

import pytest
import safetensors
import torch

from runner.devices import messages, replicas
from runner.devices.pytorch.places import HOST
from runner.protocol.job import Mode
from tests.processes import free_port


@pytest.fixture
def wire(monkeypatch):
    """Holds what replica 0 has broadcast, until it is received."""
    sent = []

    def broadcast(tensor, sender):
        return sent.append(tensor) if sender == "this one" else tensor.copy_(sent.pop(0))

    monkeypatch.setattr("torch.distributed.get_rank", lambda: "this one")
    monkeypatch.setattr("torch.distributed.broadcast", broadcast)
    return sent


def test_a_message_arrives_as_it_was_sent(wire):
    weight = torch.randn(3, 2, requires_grad=True)
    tensors = {"weight": weight, "tied": weight, "view": weight.T, "count": torch.tensor(7), "empty": torch.zeros(0, 2)}
    tensors |= {"mask": weight > 0, "half": weight.bfloat16(), "complex": torch.randn(2, dtype=torch.complex64)}
    for content in (tensors, {}):
        messages.send({"rate": 0.1}, content, HOST)
        header, received = messages.receive(0, HOST)
        assert header == {"rate": 0.1}
        torch.testing.assert_close(received, content, rtol=0, atol=0)


class Touching:
    def __reduce__(self):
        return Path("touched").touch, ()


def test_a_pickle_is_refused_and_not_run(wire):
    content = pickle.dumps(Touching())
    wire += [torch.tensor([2, len(content)]), torch.tensor(list(b"{}" + content), dtype=torch.uint8)]
    with pytest.raises(safetensors.SafetensorError):
        messages.receive(0, HOST)
    assert not Path("touched").exists()


@pytest.mark.parametrize("nodes", [1, 2])
def test_replicas_on_one_machine_listen_only_on_its_loopback(monkeypatch, nodes):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("torch.distributed.init_process_group", lambda *_, **__: None)
    mode = Mode("train", nodes=nodes, rendezvous=f"127.0.0.1:{free_port()}" if nodes > 1 else None)
    replicas.join(mode, 0, Path("store"), False, lambda: None)
    assert [os.environ[f"{library}_SOCKET_IFNAME"] for library in ("GLOO", "NCCL")] == [replicas.LOOPBACK] * 2
