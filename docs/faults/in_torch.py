"""Faults of torch 2.14.1 on the CPU. Needs only torch, and a C++ compiler. Prints FAILS for each that is there."""

import torch
import torch._functorch.config
import torch._lazy.ts_backend
from torch.nn import functional

torch._lazy.ts_backend.init()
torch.manual_seed(0)


def report(name, actual, expected):
    error = float((actual.detach().cpu().double() - expected).norm() / expected.norm())
    print(f"{name}: {'FAILS' if error > 0.02 else 'no fault'}: off by {error:.2g} of its size")


def layer_norm_in_bfloat16():
    bias, rows = torch.zeros(64, requires_grad=True), 16384
    functional.layer_norm(torch.randn(rows, 64).bfloat16(), [64], torch.ones(64), bias).float().sum().backward()
    report("layer_norm_in_bfloat16", bias.grad, torch.full([64], rows, dtype=torch.float64))


def mask_drawn_again():
    x = torch.ones(1000, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        y = torch.compile(lambda x: functional.dropout(x, 0.5))(x)
        y.sum().backward()
    report("mask_drawn_again", x.grad, y.detach().double())


def copy_after_update():
    def remember(before, now):
        before[0:, :] = now[0:, :]
        now.add_(1)

    before, now = torch.zeros(8, 8), torch.ones(8, 8)
    torch.compile(remember)(before, now)
    report("copy_after_update", before, torch.ones(8, 8, dtype=torch.float64))


def transposed_pool():
    def pool(x):
        return functional.max_pool3d(x, 3).sum()  # with padding, the backward pass can write outside the gradient

    x = torch.randn(2, 2, 3, 6, 6).mT.requires_grad_()
    [actual], [expected] = (torch.autograd.grad(y, x) for y in (torch.compile(pool)(x), pool(x.double())))
    report("transposed_pool", actual, expected)


def symbolic_strides():
    stem = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.Conv2d(8, 16, 3, 2, 1))
    norm, last = torch.nn.LayerNorm(16), torch.nn.Conv2d(16, 16, 3, 1, 1)
    compiled = torch.compile(lambda x: last(norm(stem(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)), dynamic=True)
    try:
        compiled(torch.randn(2, 3, 24, 40))
        print("symbolic_strides: no fault")
    except RuntimeError as error:
        print(f"symbolic_strides: FAILS: {str(error).splitlines()[0]}")


def optimizer_attribute_lost():
    class Harmonic(torch.optim.Optimizer):
        calls = 0

        @torch.no_grad()
        def step(self):
            self.calls += 1
            self.param_groups[0]["params"][0].add_(1 / self.calls)

    weight = torch.zeros(1, requires_grad=True)
    optimizer = Harmonic([weight], {})
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(3):
        step()
    report("optimizer_attribute_lost", weight, torch.tensor([1 + 1 / 2 + 1 / 3], dtype=torch.float64))


def lazy_statistics_twice():
    norm, x = torch.nn.BatchNorm1d(2).to("lazy"), torch.ones(4, 2)
    y = norm(x.to("lazy"))
    y.sum().cpu()
    torch._lazy.mark_step()
    report("lazy_statistics_twice", norm.running_mean, torch.full([2], 0.1, dtype=torch.float64))


def lazy_scaled_loss():
    logits = torch.randn(2, 3).to("lazy").requires_grad_()
    (functional.cross_entropy(logits, torch.tensor([0, 1]).to("lazy")) * 0.5).backward()
    try:
        logits.grad.cpu()
        print("lazy_scaled_loss: no fault")
    except RuntimeError as error:
        print(f"lazy_scaled_loss: FAILS: {str(error).strip().splitlines()[-1]}")


for fault in (
    layer_norm_in_bfloat16,
    mask_drawn_again,
    copy_after_update,
    transposed_pool,
    symbolic_strides,
    optimizer_attribute_lost,
    lazy_statistics_twice,
    lazy_scaled_loss,
):
    fault()
