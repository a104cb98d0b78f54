"""Small models written after public bug reports. tests/checks/test_reported.py has the right outcome of each."""

import torch
from torch import nn


class Fit(nn.Module):
    """Fits a chain of layers to a fixed wave."""

    def __init__(self, **layers):
        super().__init__()
        self.body = nn.Sequential()
        for name, layer in layers.items():
            self.body.add_module(name, layer)

    def forward(self, x):
        y = self.body(x)
        goal = torch.arange(y.numel(), dtype=torch.float32).sin().reshape(y.shape)
        return {"y": y, "loss": (y.float() - goal).square().mean()}


def _flat(layer):
    return Fit(first=nn.Linear(8, 8), suspect=layer), {"x": torch.randn(8, 8)}


# Real faults of torch 2.14.1 and ONNX Runtime 1.32.


def dropout_mlp():
    """The control for the next one."""
    model = Fit(first=nn.Linear(8, 64), act=nn.Tanh(), suspect=nn.Dropout(0.5), last=nn.Linear(64, 4))
    return model, {"x": torch.randn(16, 8)}


def dropout_redrawn():
    """Inductor's backward pass draws another mask: pytorch/pytorch#190758"""
    import torch._functorch.config

    torch._functorch.config.activation_memory_budget = 0.0
    return dropout_mlp()


class Remember(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("now", torch.randn(8, 8))
        self.register_buffer("before", torch.zeros(8, 8))

    def forward(self, x):
        self.before[0:, :] = self.now[0:, :]
        self.now.add_(1)
        return x.tanh()


def copy_then_update():
    """Inductor gets `before` wrong: pytorch/pytorch#198131"""
    return _flat(Remember())


class CrossNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.rand(8) + 0.5), nn.Parameter(torch.randn(8))

    def forward(self, x):
        centred = x - x.mean(-1)
        return centred / (centred.pow(2).mean(-1) + 1e-5).sqrt() * self.gain + self.shift


class Banned(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.suspect = nn.Linear(8, 8), CrossNorm()

    def forward(self, x):
        return {"scores": self.suspect(self.first(x)).masked_fill(torch.arange(8) == 7, -1e9)}


def wrong_fusion_beside_a_mask():
    """ONNX Runtime takes CrossNorm for a LayerNorm: microsoft/onnxruntime#31144"""
    return Banned(), {"x": torch.randn(8, 8)}


def layer_norm_of_many_rows():
    """Under autocast, torch's CPU kernel sums the rows of the weights' gradients in bfloat16."""
    return Fit(first=nn.Linear(8, 64), suspect=nn.LayerNorm(64)), {"x": torch.randn(16384, 8) + 1}


# Models that are easy to judge wrongly.


class Ramp(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        bound = 0.3 + 0.01 * self.calls
        return x.clamp(-bound, bound)


def python_state():
    """A graph freezes a number that eager PyTorch changes."""
    return _flat(Ramp())


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
        self.head = nn.Linear(16, 3)

    def forward(self, x, padding):
        y = self.head(self.stack(x, src_key_padding_mask=padding))
        return {"y": y, "loss": y[:, 0].square().mean()}


def padded_encoder():
    """Eager inference would take its fast path, which skips the padding."""
    return Encoder(), {"x": torch.randn(3, 6, 16), "padding": torch.arange(6) >= torch.tensor([[6], [4], [2]])}


def bfloat16_weights():
    """Inductor is nearer to float64 on it than eager PyTorch is."""
    model = Fit(
        first=nn.Conv2d(3, 8, 3), act=nn.GELU(), norm=nn.GroupNorm(2, 8), gate=nn.SiLU(), last=nn.Conv2d(8, 4, 3)
    )
    return model.bfloat16(), {"x": torch.randn(2, 3, 8, 8).bfloat16()}


def _around(layer, *shape):
    return Fit(first=nn.Linear(shape[-1], shape[-1]), suspect=layer), {"x": torch.randn(shape)}


def weight_norm():
    return _around(nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3)), 2, 4, 6, 6)


def cumulative_batch_norm():
    return _around(nn.BatchNorm2d(4, momentum=None), 2, 4, 6, 6)


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("factors", torch.exp(1j * torch.rand(5, 3)), persistent=False)

    def forward(self, x):
        return torch.view_as_real(self.factors * torch.view_as_complex(x.unflatten(1, (3, 2)))).flatten(1)


def complex_rotary():
    return _around(Rotation(), 5, 6)


def embedding_bag():
    return Fit(bag=nn.EmbeddingBag(20, 6), last=nn.Linear(6, 3)), {"x": torch.randint(20, (3, 4))}
