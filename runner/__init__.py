"""Compile a PyTorch model for an accelerator, prove it against eager PyTorch, and record the verdict."""

from pathlib import Path

__all__ = ["__version__"]
__version__ = "0.1.0"

# A checkout keeps conf/, models/ and datasets/ beside this package; a wheel has them inside it.
if not (Path(__file__).parent / "conf").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
