import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

import runner


def test_fused_loss():
    sample = torch.randn(8, 16, requires_grad=True), torch.randn(40, 16, requires_grad=True), torch.randint(40, (8,))
    fused = lambda x, w, labels: liger_fused_linear_cross_entropy(x, w, labels, reduction="none")  # noqa: E731
    plain = lambda x, w, labels: torch.nn.functional.cross_entropy(x @ w.T, labels, reduction="none")  # noqa: E731
    assert runner.check(fused, sample, reference=plain)


def patch(model):
    """Its RMSNorm and SwiGLU do not run in the interpreter."""
    apply_liger_kernel_to_llama(model=model, rms_norm=False, swiglu=False)
