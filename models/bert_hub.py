"""BERT as a plug-in: its sizes, and its weights from and for Hugging Face."""

from __future__ import annotations

import json
from pathlib import Path

from torch import nn

from runner.errors import InvalidInput
from runner.model import InputSpec, Model, TextSpec
from runner.storage.files import download, write_text
from runner.storage.weights import WeightsFile, read_weights, save_weights

from . import bert

OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
REDUNDANT = ("cls.predictions.decoder.", "bert.embeddings.position_ids")  # tied weights, and a buffer we do not have


class Bert(Model):
    size_advice = "Lower model.layers or model.hidden"

    def __init__(
        self,
        layers: int,
        hidden: int,
        heads: int,
        dropout: float,
        hub_id: str,
        sequence_length: int,
        mask_tokens: int,
        recompute: bool,
    ) -> None:
        if hidden % heads:
            raise InvalidInput(f"model.heads={heads} does not divide model.hidden={hidden}")
        if not mask_tokens < sequence_length <= bert.POSITIONS:
            raise InvalidInput(
                f"model.sequence_length={sequence_length} must be above model.mask_tokens={mask_tokens}, "
                f"and at most {bert.POSITIONS}"
            )
        self._size = bert.Size(layers, hidden, heads, dropout)
        self.pretrained_source = hub_id
        self.recomputes = recompute
        self.inputs = InputSpec(text=TextSpec(sequence_length, mask_tokens, bert.VOCABULARY, hub_id))

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        network = bert.BertForPretraining(self._size, self.recomputes)
        if pretrained:
            advice = "Name a local file with model.checkpoint, or use random weights with model.pretrained=false"
            file = download(str(self.pretrained_source), "model.safetensors", advice)
            self.adapt(read_weights(file)).load_into(network)
        return network

    def adapt(self, weights: WeightsFile) -> WeightsFile:
        def renamed(name: str) -> str:
            return next((name.replace(old, new) for old, new in OLD_NAMES.items() if name.endswith(old)), name)

        kept = {renamed(name): tensor for name, tensor in weights.tensors.items() if not name.startswith(REDUNDANT)}
        return WeightsFile(weights.path, kept)

    def export(self, network: nn.Module, folder: Path) -> None:
        size = self._size
        config = {
            "model_type": "bert",
            "architectures": ["BertForPreTraining"],
            "vocab_size": bert.VOCABULARY,
            "num_hidden_layers": size.layers,
            "hidden_size": size.hidden,
            "num_attention_heads": size.heads,
            "intermediate_size": 4 * size.hidden,
            "hidden_dropout_prob": size.dropout,
            "attention_probs_dropout_prob": size.dropout,
        }
        write_text(folder / "transformers" / "config.json", json.dumps(config, indent=2) + "\n")
        save_weights(folder / "transformers" / "model.safetensors", network)
