"""Small networks to quantize, and the ways in which users do that."""

import torch
from torch import nn

from runner.host.machine import lacks_vnni

# Without VNNI, the runtimes' products of 8 bits really saturate. This option gives ONNX Runtime exact ones.
EXACT = {"session.x64quantprecision": 1}
HAS_VNNI = not lacks_vnni()


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32), nn.Linear(32, 10))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
        nn.init.normal_(self.norm.bias, std=0.2)

    def forward(self, x):
        return self.act(self.norm(self.conv(x)) + x)


def cnn():
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, Block(), nn.Flatten(), nn.Linear(8 * 4 * 4, 10)).eval()


def with_torchao(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))


def with_fake_quantize(model):
    """As after quantization-aware training."""
    quantizer = torch.ao.quantization.FakeQuantize()
    quantizer(torch.linspace(-1, 3, 9))
    quantizer.disable_observer()
    model.insert(2, quantizer)
    return model
