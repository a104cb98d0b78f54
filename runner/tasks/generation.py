"""Generation as two steps. Prefill returns the KV cache of a batch of prompts, and decoding keeps it as its state."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.errors import InvalidInput, raising
from runner.step import Step, Tensors, snapshot
from runner.tasks.causal_lm import PROMPTS
from runner.tasks.kv_cache import KvCache, Slot
from runner.tasks.text import Encoded, TextTask

CACHE = "kv_cache"  # the prefix of the cache's tensors, as outputs of prefill and as buffers in decoding
CACHE_KEYWORDS = ("past_key_values", "cache_params", "cache")  # models differ in what they call it
OPTIONAL_KEYWORDS = ("position_ids", "logits_to_keep")  # given only to a model that names them


class _WithCache(nn.Module):
    def __init__(self, network: nn.Module, cache: KvCache) -> None:
        super().__init__()
        self.network, self.cache = network, cache
        self._accepted = set(inspect.signature(network.forward).parameters)
        self._keyword = next((name for name in CACHE_KEYWORDS if name in self._accepted), CACHE_KEYWORDS[0])

    def logits(self, **keywords: Any) -> Tensor:
        keywords = {key: x for key, x in keywords.items() if key in self._accepted or key not in OPTIONAL_KEYWORDS}
        return self.network(**keywords).logits

    def next_logits(self, cache: Any, inputs: Tensors, token: Tensor | None = None) -> Tensor:
        """Those that follow the token at the index `token`, or the last."""
        kept = 1 if token is None else token
        logits = self.logits(**inputs, **{self._keyword: cache}, use_cache=True, logits_to_keep=kept)
        if token is not None and "logits_to_keep" not in self._accepted:
            logits = logits.index_select(1, token)
        return logits[:, -1]


class Prefill(_WithCache):
    filled_layout: list[dict[str, Any]]  # of the cache after a call
    clears_padding = False

    def forward(self, last_token: Tensor | None = None, **inputs: Tensor) -> Tensors:
        """`last_token` is given where the padding is on the right."""
        ids = inputs["input_ids"]
        if not self.cache.has_recurrence:  # ALiBi takes the number of keys from the mask
            inputs["attention_mask"] = functional.pad(inputs["attention_mask"], (0, self.cache.length - ids.shape[1]))
        cache = self.cache.assemble(lambda slot: ids.new_zeros(slot.shape, dtype=slot.dtype), ids.device)
        logits = self.next_logits(cache, inputs, last_token)
        self.filled_layout, tensors = self.cache.take_apart()
        if self.clears_padding:
            mask = functional.pad(inputs["attention_mask"], (0, self.cache.length - inputs["attention_mask"].shape[1]))
            tensors = {name: _without_padding(x, mask) for name, x in tensors.items()}
        return {"logits": logits, **{f"{CACHE}.{name}": x for name, x in tensors.items()}}

    def alone(self, tokens: Tensor, count: int) -> Tensors:
        """The logits that follow the last `count` tokens of one text, without padding and without a cache."""
        inputs = {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens[None])}
        with raising(InvalidInput, "the model fails in eager PyTorch on a text without padding"):
            logits = self.logits(**inputs, use_cache=False, logits_to_keep=count)
        return {"logits": logits[0, -count:]}

    def decoder(self, outputs: Tensors) -> Decode:
        """It goes on from the `outputs` of the last call, and shares this module's weights."""
        if not any(x.is_floating_point() for x in cache_of(outputs).values()):
            raise InvalidInput("the model does not use the static cache of transformers")
        network, cache = copy.copy(self.network), copy.deepcopy(self.cache)
        network._modules = {**network._modules, CACHE: (state := nn.Module())}
        for name, x in snapshot(cache_of(outputs)).items():
            state.register_buffer(name.partition(".")[2], x)
        cache.layout = self.filled_layout
        return Decode(network, cache)


class Decode(_WithCache):
    """The place to write in the cache is an input, since not every device can keep an integer as state."""

    next_layout: list[dict[str, Any]]

    def forward(self, cache_position: Tensor, **inputs: Tensor) -> Tensors:
        state = getattr(self.network, CACHE)

        def tensor_of(slot: Slot) -> Tensor:
            return cache_position.clone() if slot.is_counter else getattr(state, slot.name)

        cache = self.cache.assemble(tensor_of, cache_position.device)
        if not self.cache.has_attention:  # a recurrent layer would multiply the new token by the whole mask
            del inputs["attention_mask"]
        logits = self.next_logits(cache, inputs)
        self.next_layout, tensors = self.cache.take_apart()
        for name, x in tensors.items():
            if x is not getattr(state, name):  # the model has replaced it, and has not written into it
                getattr(state, name).copy_(x)
        return {"logits": logits}


class Generation(TextTask):
    sample_texts = PROMPTS

    def wrap(self, network: nn.Module) -> nn.Module:
        ends = getattr(getattr(network, "generation_config", None), "eos_token_id", None)
        self._end_ids = [ends] if isinstance(ends, int) else ends or []
        with raising(InvalidInput, "transformers has no static cache for this model"):
            return Prefill(network, KvCache(network.config, self.spec.sequence_length + self.spec.new_tokens)).eval()

    def for_transform(self, step: Step) -> Step:
        """Kernels for attention differ in what they leave at padded positions, and so in the cache there."""
        prefill: Any = (step := step.shared()).module
        prefill.clears_padding = True
        return step

    def encode(self, text: str) -> list[Encoded]:
        if len(tokens := self.tokenizer.encode(text)) > (limit := self.spec.sequence_length):
            raise InvalidInput(f"the prompt {text[:40]!r} has {len(tokens)} tokens, but model.sequence_length={limit}")
        return [Encoded(tokens)] if tokens else []

    def example(self, encoded: Encoded, generator: np.random.RandomState) -> Tensors:
        return self._left_padded(encoded.tokens)

    def first_tokens(self, batch: Tensors, count: int) -> Tensors:
        """The data's batch with each prompt cut to `count` tokens."""
        rows = [self._left_padded(prompt_tokens(batch, row)[:count].tolist()) for row in range(len(batch["input_ids"]))]
        return {key: torch.stack([row[key] for row in rows]) for key in batch}

    def _left_padded(self, tokens: Sequence[int]) -> Tensors:
        ids, mask = (x.roll(-len(tokens)) for x in (self.padded(tokens), self.padded([1] * len(tokens), 0)))
        return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(0) - 1).clamp(min=0)}

    def decode_batch(self, prompts: Tensors, tokens: Tensor, number: int) -> Tensors:
        """The batch that feeds each row's new token of this number, counted from 1."""
        end = int(prompts["last_token"]) + 1 if "last_token" in prompts else self.spec.sequence_length
        mask = functional.pad(prompts["attention_mask"], (0, self.spec.new_tokens))
        mask[:, end : end + number] = 1
        batch = {"input_ids": tokens[:, None], "attention_mask": mask, "cache_position": torch.tensor(end + number - 1)}
        if "position_ids" in prompts:
            batch["position_ids"] = prompts["position_ids"][:, -1:] + number
        return batch

    def decode_step(self, prefill: Step, outputs: Tensors) -> Step:
        """`prefill` has just returned `outputs` for its sample, which give the initial cache. They share weights."""
        module: Any = prefill.module
        sample = self.decode_batch(prefill.sample, outputs["logits"].argmax(1), 1)
        return dataclasses.replace(prefill, module=module.decoder(outputs), sample=sample)

    def text(self, tokens: Sequence[int]) -> str:
        """Up to the first token that ends a text."""
        end = next((at for at, token in enumerate(tokens) if token in self._end_ids), len(tokens))
        return self.tokenizer.decode(tokens[:end])

    def prompt(self, prompts: Tensors, row: int) -> str:
        return self.tokenizer.decode(prompt_tokens(prompts, row).tolist())


def _without_padding(cached: Tensor, mask: Tensor) -> Tensor:
    has_tokens = cached.ndim == 4 and (cached.shape[0], cached.shape[2]) == mask.shape
    return cached * mask[:, None, :, None].to(cached.dtype) if has_tokens else cached


def prompt_tokens(prompts: Tensors, row: int) -> Tensor:
    return prompts["input_ids"][row][prompts["attention_mask"][row] == 1]


def cache_of(tensors: Tensors) -> Tensors:
    return {name: x for name, x in tensors.items() if name.startswith(f"{CACHE}.")}
