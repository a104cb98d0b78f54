"""Generation as two steps. Prefill returns the KV cache of a batch of prompts, and decoding keeps it as its state."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from runner.errors import InvalidInput, raising
from runner.step import Step, Tensors, snapshot
from runner.tasks.causal_lm import PROMPTS
from runner.tasks.kv_cache import KvCache, Slot
from runner.tasks.text import Encoded, TextTask

CACHE = "kv_cache"  # the prefix of the cache's tensors, as outputs of prefill and as buffers in decoding
CACHE_KEYWORDS = ("past_key_values", "cache_params", "cache")  # models differ in what they call it


class _WithCache(nn.Module):
    def __init__(self, network: nn.Module, cache: KvCache) -> None:
        super().__init__()
        self.network, self.cache = network, cache
        self._accepted = set(inspect.signature(network.forward).parameters)
        self._keyword = next((name for name in CACHE_KEYWORDS if name in self._accepted), CACHE_KEYWORDS[0])

    def last_logits(self, cache: Any, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor) -> Tensor:
        optional = {"position_ids": position_ids, "logits_to_keep": 1}
        keywords = {self._keyword: cache, **{key: value for key, value in optional.items() if key in self._accepted}}
        return self.network(input_ids=input_ids, attention_mask=attention_mask, use_cache=True, **keywords).logits[
            :, -1
        ]


class Prefill(_WithCache):
    filled_layout: list[dict[str, Any]]  # of the cache after a call

    def forward(self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor) -> Tensors:
        cache = self.cache.assemble(lambda slot: input_ids.new_zeros(slot.shape, dtype=slot.dtype), input_ids.device)
        logits = self.last_logits(cache, input_ids, attention_mask, position_ids)
        self.filled_layout, tensors = self.cache.take_apart()
        return {"logits": logits, **{f"{CACHE}.{name}": x for name, x in tensors.items()}}


class Decode(_WithCache):
    """The place to write in the cache is an input, since not every device can keep an integer as state."""

    next_layout: list[dict[str, Any]]

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, cache_position: Tensor
    ) -> Tensors:
        state = getattr(self.network, CACHE)

        def tensor_of(slot: Slot) -> Tensor:
            return cache_position.clone() if slot.is_counter else getattr(state, slot.name)

        cache = self.cache.assemble(tensor_of, input_ids.device)
        logits = self.last_logits(cache, input_ids, attention_mask, position_ids)
        self.next_layout, tensors = self.cache.take_apart()
        for name, x in tensors.items():
            if x is not getattr(state, name):  # the model has replaced it, and has not written into it
                getattr(state, name).copy_(x)
        return {"logits": logits}


class Generation(TextTask):
    sample_texts = PROMPTS

    @property
    def cache_length(self) -> int:
        return self.spec.sequence_length + self.spec.new_tokens

    def wrap(self, network: nn.Module) -> nn.Module:
        ends = getattr(getattr(network, "generation_config", None), "eos_token_id", None)
        self._end_ids = [ends] if isinstance(ends, int) else ends or []
        with raising(InvalidInput, "transformers has no static cache for this model"):
            return Prefill(network, KvCache(network.config, self.cache_length))

    def encode(self, text: str) -> list[Encoded]:
        if len(tokens := self.tokenizer.encode(text)) > (limit := self.spec.sequence_length):
            raise InvalidInput(f"the prompt {text[:40]!r} has {len(tokens)} tokens, but model.sequence_length={limit}")
        return [Encoded(tokens)] if tokens else []

    def example(self, encoded: Encoded, generator: np.random.RandomState) -> Tensors:
        """Padded on the left, so that all prompts end at the same place in the cache."""
        padding = self.spec.sequence_length - len(encoded.tokens)
        example = {key: x.roll(padding) for key, x in super().example(encoded, generator).items()}
        return {**example, "position_ids": (example["attention_mask"].cumsum(0) - 1).clamp(min=0)}

    def decode_batch(self, prompts: Tensors, tokens: Tensor, number: int) -> Tensors:
        """The batch that feeds each row's new token of this number, counted from 1."""
        mask = torch.zeros(len(tokens), self.cache_length, dtype=torch.int64)
        mask[:, : self.spec.sequence_length] = prompts["attention_mask"]
        mask[:, self.spec.sequence_length :][:, :number] = 1
        positions = prompts["position_ids"][:, -1:] + number
        place = torch.tensor(self.spec.sequence_length + number - 1)
        return {
            "input_ids": tokens[:, None],
            "attention_mask": mask,
            "position_ids": positions,
            "cache_position": place,
        }

    def decode_step(self, prefill: Step) -> Step:
        """It shares the weights of `prefill`. Its sample and its initial cache follow the sample's prompts."""
        module: Any = prefill.module
        with torch.no_grad():
            outputs = module(**snapshot(prefill.sample))
        if not (tensors := cache_of(outputs)) or not any(x.is_floating_point() for x in tensors.values()):
            raise InvalidInput("the model does not use the static cache of transformers")
        network, cache = copy.copy(module.network), copy.deepcopy(module.cache)
        network._modules = {**network._modules, CACHE: (state := nn.Module())}
        for name, x in snapshot(tensors).items():
            state.register_buffer(name.partition(".")[2], x)
        cache.layout = module.filled_layout
        sample = self.decode_batch(prefill.sample, outputs["logits"].argmax(1), 1)
        step = dataclasses.replace(prefill, module=Decode(network, cache), sample=sample)
        tried: Any = step.copy().module
        with raising(InvalidInput, "the model fails in eager PyTorch when it decodes"), torch.no_grad():
            tried(**snapshot(sample))
        if tried.next_layout != cache.layout:
            raise InvalidInput("the model's cache is not static: a shape or a number in it changes with each token")
        return step

    def text(self, tokens: Sequence[int]) -> str:
        """Up to the first token that ends a text."""
        end = next((at for at, token in enumerate(tokens) if token in self._end_ids), len(tokens))
        return self.tokenizer.decode(tokens[:end])

    def prompt(self, prompts: Tensors, row: int) -> str:
        return self.tokenizer.decode(prompts["input_ids"][row][prompts["attention_mask"][row] == 1].tolist())


def cache_of(tensors: Tensors) -> Tensors:
    return {name: x for name, x in tensors.items() if name.startswith(f"{CACHE}.")}
