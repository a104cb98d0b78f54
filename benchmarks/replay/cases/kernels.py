"""Faults of Liger's kernels, under Triton's interpreter, and of one of torch's own."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.replay.programs import Case, Kernel


def _leaf(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def positions_of_each_row() -> Kernel:
    from liger_kernel.ops.rope import LigerRopeFunction

    def plain(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotated(q, cos, sin), _rotated(k, cos, sin)

    positions = torch.arange(6) + torch.tensor([[0], [3]])
    angles = (positions[..., None] * 100 ** -torch.linspace(0, 1, 4)).repeat(1, 1, 2)
    return Kernel(LigerRopeFunction.apply, plain, (_leaf(2, 4, 6, 8), _leaf(2, 2, 6, 8), angles.cos(), angles.sin()))


def loss_of_each_token() -> Kernel:
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    def fused(logits: Tensor, labels: Tensor) -> Tensor:
        # The fixed release has another fault: it gives transposed logits a wrong gradient.
        return LigerCrossEntropyFunction.apply(logits.contiguous(), labels, None, -100, 0.0, 0.0, "none")[0]

    def plain(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, reduction="none")

    return Kernel(fused, plain, (_leaf(8, 40), torch.randint(40, (8,))))


def distance_at_ties() -> Kernel:
    """Both distributions are zero in the slots that pad the vocabulary."""
    from liger_kernel.ops.tvd import LigerTVDLossFunction

    def plain(p: Tensor, q: Tensor) -> Tensor:
        return (p - q).abs().sum() / 2 / len(p)

    p, q = functional.pad(torch.randn(2, 8, 29).softmax(-1), (0, 3))
    return Kernel(LigerTVDLossFunction.apply, plain, (p.clone().requires_grad_(), q.clone()))


def _distillation(beta: float, labels: Tensor) -> Kernel:
    from liger_kernel.chunked_loss.jsd_loss import LigerFusedLinearJSDLoss

    fused = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=beta, compiled=False)

    def plain(x: Tensor, head: Tensor, teacher_x: Tensor, teacher_head: Tensor, labels: Tensor) -> Tensor:
        student, teacher = (x @ head.T).log_softmax(-1), (teacher_x @ teacher_head.T).log_softmax(-1)
        mixed = ((1 - beta) * student.exp() + beta * teacher.exp()).log()
        each = beta * teacher.exp() * (teacher - mixed) + (1 - beta) * student.exp() * (student - mixed)
        return (each.sum(-1) * (labels != -100)).sum() / (labels != -100).sum()

    head, teacher_head = torch.randn(2, 20, 16) / 4
    sample = _leaf(8, 16), head.clone().requires_grad_(), torch.randn(8, 16), teacher_head.clone(), labels
    return Kernel(lambda *arguments: fused(*arguments), plain, sample)


def ignored_tokens() -> Kernel:
    return _distillation(0.5, torch.tensor([-100, -100, 3, 7, 1, 19, 4, 12]))


def unequal_mixture() -> Kernel:
    return _distillation(0.2, torch.randint(20, (8,)))


def strided_attention(copies: bool = False) -> Kernel:
    def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if copies:
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT / 4).softmax(-1) @ v

    return Kernel(fused, plain, tuple(torch.randn(2, 2, 16, 16).mT for _ in range(3)))


FIXED = "liger-0.8.7"
CASES = [
    Case(
        "linkedin/Liger-Kernel/pull/477",
        "Liger's rotary embedding gives all rows the first row's positions",
        positions_of_each_row,
        library="liger-0.5.2",
        fixed=FIXED,
    ),
    Case(
        "linkedin/Liger-Kernel/issues/678",
        "Liger's cross-entropy without a reduction scales all gradients by the first token's",
        loss_of_each_token,
        library="liger-0.5.8",
        fixed=FIXED,
    ),
    Case(
        "linkedin/Liger-Kernel/issues/1373",
        "Liger's total variation distance has a gradient where the distributions are equal",
        distance_at_ties,
        library="liger-0.8.1",
        fixed=FIXED,
    ),
    Case(
        "linkedin/Liger-Kernel/pull/974",
        "Liger's distillation loss counts the ignored tokens",
        ignored_tokens,
        library="liger-0.6.4",
        fixed=FIXED,
    ),
    Case(
        "linkedin/Liger-Kernel/pull/609",
        "Liger's distillation loss ignores its `beta`",
        unequal_mixture,
        library="liger-0.5.3",
        fixed=FIXED,
    ),
    Case(
        "pytorch/pytorch/pull/187506",
        "torch's flash attention for CPUs ignores the stride of the last axis",
        strided_attention,
        twin=partial(strided_attention, copies=True),
    ),
]
