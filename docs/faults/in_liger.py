"""A fault of liger-kernel 0.8.7. Needs that, torch and Triton, but no GPU. Prints FAILS if it is there."""

import importlib
import os

import torch
from torch.nn import functional

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
liger = importlib.import_module("liger_kernel.transformers.functional")

torch.manual_seed(0)
logits, labels = torch.randn(40, 8).T.requires_grad_(), torch.randint(40, (8,))
exact = logits.detach().double().requires_grad_()
functional.cross_entropy(exact, labels).backward()
liger.liger_cross_entropy(logits, labels).backward()
error = float((logits.grad - exact.grad).norm() / exact.grad.norm())
print(f"transposed_logits: {'FAILS' if error > 0.02 else 'no fault'}: the gradient is off by {error:.2g} of its size")
