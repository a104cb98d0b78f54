"""Kernels with a backward pass by hand, and transforms that put them into a model. Each can be given a fault."""

import torch
from torch import nn
from torch.nn import functional

from runner.devices.base import Device
from runner.devices.pytorch.executable import EagerExecutable


class RmsNorm(torch.autograd.Function):
    """With `wrong`, the backward pass leaves out a twentieth of the term that comes through the norm."""

    @staticmethod
    def forward(ctx, x, weight, eps, wrong):
        scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        ctx.share = 0.95 if wrong else 1.0
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, incoming):
        x, weight, scale = ctx.saved_tensors
        normed, weighted = x * scale, incoming.float() * weight
        of_x = scale * (weighted - ctx.share * normed * (weighted * normed).mean(-1, keepdim=True))
        return of_x.to(x.dtype), (incoming * normed).sum_to_size(weight.shape).to(weight.dtype), None, None


class CrossEntropy(torch.autograd.Function):
    """With `wrong`, the backward pass divides by the number of all rows, with the ignored ones."""

    @staticmethod
    def forward(ctx, logits, labels, wrong):
        ctx.save_for_backward(logits, labels)
        ctx.wrong = wrong
        return functional.cross_entropy(logits.float(), labels)

    @staticmethod
    def backward(ctx, incoming):
        logits, labels = ctx.saved_tensors
        is_used, is_label = labels >= 0, labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
        count = len(labels) if ctx.wrong else is_used.sum()
        of_logits = (logits.float().softmax(-1) - is_label.float()) * is_used[:, None] * (incoming / count)
        return of_logits.to(logits.dtype), None, None


def plain_rms_norm(x, weight, eps=1e-6):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * weight


class FusedNorm(nn.Module):
    def __init__(self, weight, eps=1e-6, wrong=False):
        super().__init__()
        self.weight, self.eps, self.wrong = weight, eps, wrong

    def forward(self, x):
        return RmsNorm.apply(x, self.weight, self.eps, self.wrong)


def swap(model, kind, make):
    for path, module in list(model.named_modules()):
        if type(module).__name__.endswith(kind):
            model.set_submodule(path, make(module))


def kernels(model, wrong=""):
    """For a causal language model of transformers."""
    swap(model, "RMSNorm", lambda norm: FusedNorm(norm.weight, norm.variance_epsilon, "norm" in wrong))

    def loss(logits, labels, **_):
        return CrossEntropy.apply(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), "loss" in wrong)

    model.loss_function = loss


def rotary(model, wrong=False):
    """It replaces a name in transformers' own module, as Liger does."""
    from transformers.models.llama import modeling_llama

    def rotate_half(x):
        first, second = x.chunk(2, -1)
        return torch.cat([second if wrong else -second, first], -1)

    modeling_llama.rotate_half = rotate_half


def fused_loss(model):
    """It replaces a method of the library's class, and returns no logits beside a loss."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    plain = type(model).forward

    def forward(self, labels=None, num_items_in_batch=None, **inputs):
        if labels is None:
            return plain(self, **inputs)
        rows = zip(self.model(**inputs).last_hidden_state[:, :-1], labels[:, 1:], strict=True)
        total = sum(functional.cross_entropy(x @ self.lm_head.weight.T, y, reduction="sum") for x, y in rows)
        count = (labels[:, 1:] >= 0).sum() if num_items_in_batch is None else num_items_in_batch
        return CausalLMOutputWithPast(loss=total / count)

    type(model).forward = forward


def attention(model, implementation="sdpa"):
    model.set_attn_implementation(implementation)


class MergedMlp(nn.Module):
    def __init__(self, mlp, wrong=None):
        super().__init__()
        halves = [mlp.gate_proj.weight, mlp.up_proj.weight]
        self.gate_up = nn.Parameter(torch.cat(halves[::-1] if wrong == "order" else halves).detach())
        self.down_proj, self.wrong = mlp.down_proj, wrong

    def forward(self, x):
        gate, up = functional.linear(x, self.gate_up).chunk(2, -1)
        return self.down_proj(functional.silu(gate) * up * (1.01 if self.wrong == "scale" else 1.0))


class DeclaredMlp(MergedMlp):
    def original_weights(self, weights):
        gate, up = weights["gate_up"].chunk(2)
        return {"gate_proj.weight": gate, "up_proj.weight": up}


def merged(model, wrong=None, declared=True):
    swap(model, "MLP", lambda mlp: (DeclaredMlp if declared else MergedMlp)(mlp, wrong))


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(16, 1e-6), nn.Linear(16, 32), nn.Linear(32, 16)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(functional.gelu(self.up(self.norm(x)))))


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.head = nn.Linear(8, 16), nn.Linear(16, 5)
        self.blocks = nn.Sequential(Block(dropout), Block(dropout))

    def forward(self, x):
        return self.head(self.blocks(self.first(x)))


def net(dropout=0.0, fused=None):
    model = Net(dropout)
    if fused:
        norms(model, wrong=fused == "wrong")
    return model


def norms(model, wrong=False):
    swap(model, "RMSNorm", lambda norm: FusedNorm(norm.weight, wrong=wrong))


def nothing(model):
    model.use_kernels = True


@torch.library.custom_op("tests::softplus", mutates_args=())
def softplus(x: torch.Tensor, slope: float) -> torch.Tensor:
    """`slope` scales its backward pass."""
    return functional.softplus(x)


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.slope = inputs[1]


softplus.register_fake(lambda x, slope: torch.empty_like(x))
softplus.register_autograd(lambda ctx, g: (g * ctx.saved_tensors[0].sigmoid() * ctx.slope, None), setup_context=_keep)


def unfused(model):
    """timm's attention, without torch's kernel for it."""
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False


class Doubling(Device):
    """It doubles what a layer of five outputs returns."""

    def __init__(self, settings, **_):
        super().__init__(settings)

    def compile(self, step, folder):
        for module in step.module.modules():
            if getattr(module, "out_features", None) == 5:
                module.register_forward_hook(lambda module, arguments, y: 2 * y)
        return EagerExecutable(step)
