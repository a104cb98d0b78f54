"""Sequence to sequence: an encoder reads text or speech, and a decoder is given the target, one token behind."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import numpy as np

from runner.errors import InvalidInput, raising
from runner.host.imports import import_transformers
from runner.step import Tensors
from runner.tasks.text import NO_LABEL, Encoded, TextTask, TokenPrediction


class Seq2Seq(TokenPrediction):
    takes_pairs = True
    sample_texts: Sequence[str] = (
        "translate English to German: The house is small.\tDas Haus ist klein.",
        "cola sentence: It is cold.\tacceptable",
        "translate English to French: Thank you.\tMerci.",
        "cola sentence: Cold the is.\tunacceptable",
        "summarize: It rained all day.\tit rained.",
        "sst2 sentence: A fine film.\tpositive",
        "sst2 sentence: A dull book.\tnegative",
        "summarize: We won the game.\twe won.",
    )

    def encode(self, text: str) -> list[Encoded]:
        """A tab separates the source from the target."""
        source, _, answer = text.partition("\t")
        return self.encode_pair(source, answer)

    def encode_pair(self, source: str, answer: str) -> list[Encoded]:
        """Without a target there is nothing to learn or to score."""
        tokens, source_was_cut = self.fitted(source)
        target, target_was_cut = self.fitted(answer, as_target=True) if answer.strip() else ([], False)
        return [Encoded(tokens, target, source_was_cut or target_was_cut)] if tokens else []

    def example(self, encoded: Encoded, generator: np.random.RandomState) -> Tensors:
        start = self.tokenizer.pad_id if self.spec.start_id is None else self.spec.start_id
        target = encoded.target
        if self.spec.starts_with_last and target:
            start = target[-1]
        elif target and target[0] == start:  # the tokenizer has added it
            target = target[1:]
        decoder = {"decoder_input_ids": self.padded([start, *target[:-1]]), "labels": self.padded(target, NO_LABEL)}
        return {**self.encoder_inputs(encoded, generator), **decoder}

    def encoder_inputs(self, encoded: Encoded, generator: np.random.RandomState) -> Tensors:
        return super().example(encoded, generator)

    def shown_positions(self, example: Tensors) -> list[int]:
        return [0]


class Speech(Seq2Seq):
    """The texts are the targets. The sound is made up: a tone in noise, which ends in silence within one second."""

    takes_pairs = False
    sample_texts = TextTask.sample_texts

    def encode(self, text: str) -> list[Encoded]:
        target, was_cut = self.fitted(text, as_target=True)
        return [Encoded([], target, was_cut)]

    def encoder_inputs(self, encoded: Encoded, generator: np.random.RandomState) -> Tensors:
        rate = self._extractor.sampling_rate
        seconds = np.arange(rate) / rate
        sound = 0.3 * np.sin(2 * np.pi * generator.uniform(100, 1000) * seconds) + generator.normal(0, 0.05, rate)
        sound[seconds > generator.uniform(0.5, 0.9)] = 0
        features = self._extractor(sound.astype(np.float32), sampling_rate=rate, return_tensors="pt")
        return {key: x[0] for key, x in features.items()}

    @functools.cached_property
    def _extractor(self) -> Any:
        transformers, spec = import_transformers(), self.spec
        with raising(InvalidInput, f"cannot get the feature extractor of {spec.source or spec.model_type}"):
            if spec.source:
                auto = transformers.AutoFeatureExtractor
                return auto.from_pretrained(spec.source, trust_remote_code=spec.trust_remote_code)
            return transformers.FEATURE_EXTRACTOR_MAPPING[transformers.CONFIG_MAPPING[spec.model_type]]()
