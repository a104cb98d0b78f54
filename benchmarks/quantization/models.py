"""Two small models. Each has a shortcut, which dilutes the faults of the layers beside it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CHANNELS, WIDTH, HEADS = 16, 64, 4


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.conv1, self.conv2 = (nn.Conv2d(n, CHANNELS, 3, padding=1) for n in (3, CHANNELS, CHANNELS))
        self.norm, self.relu1, self.relu2, self.relu3 = nn.BatchNorm2d(CHANNELS), nn.ReLU(), nn.ReLU(), nn.ReLU()
        self.down, self.pool = nn.Conv2d(CHANNELS, 2 * CHANNELS, 3, stride=2), nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(2 * CHANNELS, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu1(self.norm(self.stem(x)))
        x = self.relu3(x + self.conv2(self.relu2(self.conv1(x))))
        return self.head(self.pool(self.down(x)).flatten(1))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down, self.head = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, 10)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        q, k, v = (
            each(normed).unflatten(2, (HEADS, -1)).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return self.head(x + self.down(functional.gelu(self.up(self.norm2(x)))))


def build(name: str, seed: int) -> tuple[nn.Module, Tensor]:
    """With its sample."""
    torch.manual_seed(seed)
    model, shape = (Cnn(), (4, 3, 12, 12)) if name == "cnn" else (Transformer(), (2, 16, WIDTH))
    for weight in model.parameters():
        if weight.ndim > 1:  # torch's uniform weights would give all channels nearly the same scale
            nn.init.kaiming_normal_(weight, nonlinearity="linear")
    return model.eval(), torch.randn(shape)
