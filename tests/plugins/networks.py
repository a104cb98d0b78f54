"""Small models for `model=custom`."""

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional as F


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class ConvNet(nn.Module):
    def __init__(self, num_classes, middle):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.middle = middle
        self.head = nn.Linear(72, num_classes)

    def forward(self, x):
        features = self.block(x)
        return self.head(self.middle(features.flatten(1)))


def convnet(num_classes=10):
    return ConvNet(num_classes, nn.Identity())


def two_classes():
    return convnet(2)


def imagenet_21k_head():
    return convnet(21841)


def with_dropout():
    return ConvNet(10, nn.Dropout(0.5))


def every_dropout():
    """Of channels, inside attention, and of whole samples."""

    def attend(x):
        heads = x.view(-1, 2, 4, 9)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2).flatten(1)

    drop_path = Lambda(lambda x: x + x * x.new_empty(len(x), 1).bernoulli_(0.8) / 0.8)
    return ConvNet(10, nn.Sequential(nn.Unflatten(1, (8, 3, 3)), nn.Dropout2d(0.1), Lambda(attend), drop_path))


def faint_dropout():
    return ConvNet(10, Lambda(lambda x: x + F.dropout(x) * 1e-6))


def always_noisy():
    return ConvNet(10, Lambda(lambda x: x + torch.randn_like(x) / 10))


def stubbornly_random():
    return ConvNet(10, Lambda(lambda x: x * torch.randint(1, 3, x.shape)))


def not_a_number():
    return ConvNet(10, Lambda(lambda x: (-1 - x).sqrt()))


def unexportable():
    return ConvNet(10, Lambda(lambda x: (x + 1).lgamma()))


def with_graph_break():
    return ConvNet(10, Lambda(torch.compiler.disable(lambda x: x + 1)))


class Positions(nn.Module):
    """Sizes a buffer in its first call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(1), persistent=False)

    def forward(self, x):
        if len(self.table) != x.shape[1]:
            self.table = torch.linspace(0, 1, x.shape[1])
        return x * self.table


def with_lazy_buffer():
    return ConvNet(10, Positions())


def deaf():
    """Its outputs ignore its input."""
    return ConvNet(10, Lambda(lambda x: x * 0))


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(20, 6), nn.Linear(6, 1)
        self.register_buffer("positions", torch.arange(5).expand(1, 5))

    def forward(self, tokens, target, scale):
        estimate = self.out(self.words(tokens + self.positions).mean(1)).squeeze(1) * scale
        return {"loss": F.mse_loss(estimate, target), "estimate": estimate, "target": target + 1}


def regression():
    return Regression(), {"tokens": torch.randint(15, (3, 5)), "target": torch.randn(3), "scale": torch.tensor(2.0)}


def without_loss():
    class Encoder(nn.Linear):
        def forward(self, x):
            return {"code": super().forward(x)}

    return Encoder(2, 2), {"x": torch.randn(3, 2)}


def with_a_caption():
    return Lambda(lambda x: {"caption": "text"}), {"x": torch.ones(2)}


def beyond_fx2onnx():
    return ConvNet(10, Lambda(lambda x: torch.nn.functional.gaussian_nll_loss(x, x * 0, x * x + 1, reduction="none")))


class ScaledWhenTraced(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor if get_proxy_mode() else x


def plain_when_traced():
    return ConvNet(10, ScaledWhenTraced(1))


def other_when_traced():
    return ConvNet(10, ScaledWhenTraced(2))


def not_a_model():
    return "resnet"


def returning(form, width=3):
    class Forms(nn.Linear):
        def forward(self, x):
            from transformers.modeling_outputs import CausalLMOutputWithPast

            y = super().forward(x)
            return {
                "tuple": (y.square().mean(), y, None),
                "nested": {"loss": y.square().mean(), "parts": [y, {"twice": 2 * y}]},
                "transformers": CausalLMOutputWithPast(y.square().mean(), y, object(), (x + y,)),
            }[form]

    return Forms(width, width), {"x": torch.randn(2, width)}
