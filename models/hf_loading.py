"""Building a network with one of transformers' Auto classes: with all of its weights, and with no code unasked."""

from __future__ import annotations

import importlib
import logging
import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator

import torch

from runner.errors import InvalidInput, listing, raising
from runner.host.imports import import_transformers

from .hf_adapters import ADAPTER_CONFIG
from .hf_config import AUTO_CLASSES, was_saved_for

log = logging.getLogger(__name__)

# In `model.args`, these are for the function that builds the model, and not for its config.
LOADING_KEYS = ("attn_implementation", "experts_implementation", "dtype")
STATIC_EXPERTS = "batched_mm"  # the plain loop over experts has shapes that depend on the routing
WRAPPER_PREFIXES = {r"_orig_mod\.": "", r"^module\.": ""}  # which torch.compile and DataParallel add to the names


class Loader:
    def __init__(self, task: str, keywords: dict[str, Any], trusted: bool) -> None:
        library = import_transformers()
        self._task = task
        self._auto = getattr(library, AUTO_CLASSES[task])
        self._asked = keywords
        self._is_version_4 = library.__version__.startswith("4.")
        self._keywords = {**keywords, "trust_remote_code": trusted}
        if not isinstance(dtype := getattr(torch, str(self._keywords.pop("dtype", "float32")), None), torch.dtype):
            raise InvalidInput("model.args.dtype must be float32, bfloat16 or float16")
        self._keywords["torch_dtype" if self._is_version_4 else "dtype"] = dtype
        _allow_hub_kernels(trusted)

    def random(self, config: Any) -> Any:
        cause = f"transformers cannot build {config.model_type} from its config"
        with raising(InvalidInput, cause, advice=self._kernel_advice(config)):
            return self._with_static_experts(self._auto.from_config(config, **self._keywords))

    def pretrained(self, config: Any, source: str, *, resized_head: bool) -> tuple[Any, set[str]]:
        """The network, and the names of the tensors that `source` lacks. Only those of a new head may."""
        stored = str(getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)).rpartition(".")[2]
        if stored in ("bfloat16", "float16") and "dtype" not in self._asked:
            log.warning(f"The weights are stored in {stored}, and are cast to float32. model.args.dtype keeps them.")
        keywords = self._keywords if self._is_version_4 else {**self._keywords, "key_mapping": WRAPPER_PREFIXES}
        advice = self._kernel_advice(config) or "Use random weights with model.pretrained=false"
        with raising(InvalidInput, f"cannot load the weights of {source}", advice=advice), _base_of(source) as base:
            network, found = self._auto.from_pretrained(
                base, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **keywords
            )
        missing = set(found["missing_keys"])
        reshaped = {each if isinstance(each, str) else each[0] for each in found["mismatched_keys"]}
        new = _head(network) if resized_head or not was_saved_for(config, self._task) else set()
        if unfit := (missing | reshaped) - new:
            faults = {"missing": missing & unfit, "of another shape": reshaped & unfit}
            faults["not in the model"] = found["unexpected_keys"]
            described = "; ".join(f"{fault}: {listing(names, 3)}" for fault, names in faults.items() if names)
            raise InvalidInput(f"the weights of {source} do not fit the model. Tensors {described}. {advice}")
        return self._with_static_experts(network), missing | reshaped

    def _kernel_advice(self, config: Any) -> str:
        attention = str(self._asked.get("attn_implementation", config._attn_implementation))
        if "/" not in attention and "flash" not in attention:
            return ""
        return (
            "A kernel from the hub needs model.trust_remote_code=true; model.args.attn_implementation=sdpa needs none"
        )

    def _with_static_experts(self, network: Any) -> Any:
        if "experts_implementation" not in self._asked and hasattr(network, "set_experts_implementation"):
            network.set_experts_implementation(STATIC_EXPERTS)
        return network


def _head(network: Any) -> set[str]:
    """The tensors that a task adds to the base model. Only some tasks use its pooler."""
    base = network.base_model
    shared = set(map(id, base.state_dict(keep_vars=True).values()))
    if hasattr(base, "get_classifier"):  # timm's models contain their head
        shared -= set(map(id, base.get_classifier().parameters()))
    return {name for name, x in network.state_dict(keep_vars=True).items() if id(x) not in shared or "pooler." in name}


@contextmanager
def _base_of(source: str) -> Iterator[str]:
    """Hides an adapter in the same folder. transformers would load it, and then report no missing weight."""
    if not Path(source, ADAPTER_CONFIG).exists():
        yield source
        return
    with tempfile.TemporaryDirectory() as view:
        for file in Path(source).iterdir():
            if file.name != ADAPTER_CONFIG:
                Path(view, file.name).symlink_to(file.absolute())
        yield view


def _allow_hub_kernels(allowed: bool) -> None:
    """transformers downloads and imports a kernel if a config names one, or asks for flash attention or a quantizer."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # which would replace whole layers, also those of the reference
    with suppress(ImportError):  # older versions fetch none
        fetch = importlib.import_module("kernels").get_kernel if allowed else _refuse_kernel
        importlib.import_module("transformers.integrations.hub_kernels").get_kernel_hub = fetch  # type: ignore[attr-defined]


def _refuse_kernel(name: str, **_: object) -> None:
    raise ValueError(f"the kernel {name} is not fetched without model.trust_remote_code=true")
