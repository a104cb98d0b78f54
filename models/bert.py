"""BERT for pretraining, as Hugging Face computes it and under its tensors' names, in a form that any compiler takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from runner.step import Tensors

VOCABULARY, POSITIONS, SEGMENTS = 30522, 512, 2
EPS, DEVIATION = 1e-12, 0.02
PADDING_SCORE = -1e4  # its exponential is zero, and float16 holds it


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    heads: int
    dropout: float = 0.1


def _group(**modules: nn.Module) -> Any:
    return nn.ModuleDict(modules)


class Residual(nn.Module):
    def __init__(self, inputs: int, size: Size) -> None:
        super().__init__()
        self.dense = nn.Linear(inputs, size.hidden)
        self.dropout = nn.Dropout(size.dropout)
        self.LayerNorm = nn.LayerNorm(size.hidden, EPS)

    def forward(self, x: Tensor, shortcut: Tensor) -> Tensor:
        return self.LayerNorm(self.dropout(self.dense(x)) + shortcut)


class SelfAttention(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(size.hidden, size.hidden) for _ in range(3))
        self.heads = size.heads
        self.dropout = nn.Dropout(size.dropout)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        batch, length, hidden = x.shape
        projections = (project(x) for project in (self.query, self.key, self.value))
        query, key, value = (each.view(batch, length, self.heads, -1).transpose(1, 2) for each in projections)
        scores = query @ key.transpose(2, 3) * (hidden // self.heads) ** -0.5 + padding
        return (self.dropout(scores.softmax(-1)) @ value).transpose(1, 2).reshape(batch, length, hidden)


class Layer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.attention: Any = nn.ModuleDict({"self": SelfAttention(size), "output": Residual(size.hidden, size)})
        self.intermediate = _group(dense=nn.Linear(size.hidden, 4 * size.hidden))
        self.output = Residual(4 * size.hidden, size)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        x = self.attention.output(self.attention.self(x, padding), x)
        return self.output(functional.gelu(self.intermediate.dense(x)), x)


class Embeddings(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, size.hidden)
        self.position_embeddings = nn.Embedding(POSITIONS, size.hidden)
        self.token_type_embeddings = nn.Embedding(SEGMENTS, size.hidden)
        self.LayerNorm = nn.LayerNorm(size.hidden, EPS)
        self.dropout = nn.Dropout(size.dropout)

    def forward(self, words: Tensor, positions: Tensor, segments: Tensor) -> Tensor:
        x = self.word_embeddings(words) + self.position_embeddings(positions) + self.token_type_embeddings(segments)
        return self.dropout(self.LayerNorm(x))


class WordHead(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.transform = _group(dense=nn.Linear(size.hidden, size.hidden), LayerNorm=nn.LayerNorm(size.hidden, EPS))
        self.bias = nn.Parameter(torch.zeros(VOCABULARY))

    def forward(self, x: Tensor, words: Tensor) -> Tensor:
        return functional.linear(self.transform.LayerNorm(functional.gelu(self.transform.dense(x))), words, self.bias)


class BertForPretraining(nn.Module):
    def __init__(self, size: Size, recompute: bool = False) -> None:
        super().__init__()
        self.recompute = recompute
        self.bert = _group(
            embeddings=Embeddings(size),
            encoder=_group(layer=nn.ModuleList(Layer(size) for _ in range(size.layers))),
            pooler=_group(dense=nn.Linear(size.hidden, size.hidden)),
        )
        self.cls = _group(predictions=WordHead(size), seq_relationship=nn.Linear(size.hidden, 2))
        for module in self.modules():
            if isinstance(module, (nn.Linear, nn.Embedding)):
                nn.init.normal_(module.weight, std=DEVIATION)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        segment_ids: Tensor,
        input_mask: Tensor,
        masked_lm_positions: Tensor,
        masked_lm_ids: Tensor,
        masked_lm_weights: Tensor,
        next_sentence_labels: Tensor,
    ) -> Tensors:
        x = self.bert.embeddings(input_ids, position_ids, segment_ids)
        padding = (1 - input_mask[:, None, None, :]).to(x.dtype) * PADDING_SCORE
        recompute = self.recompute and self.training
        for layer in self.bert.encoder.layer:
            x = checkpoint(layer, x, padding, use_reentrant=False) if recompute else layer(x, padding)

        # The decoder is most of the work, so it runs only on the masked positions.
        masked = x.gather(1, masked_lm_positions[..., None].expand(-1, -1, x.shape[-1])).flatten(0, 1)
        logits = self.cls.predictions(masked, self.bert.embeddings.word_embeddings.weight)
        sentence_logits = self.cls.seq_relationship(self.bert.pooler.dense(x[:, 0]).tanh())

        word_losses = functional.cross_entropy(logits, masked_lm_ids.flatten(), reduction="none")
        word_loss = (word_losses * masked_lm_weights.flatten()).mean()
        loss = word_loss + functional.cross_entropy(sentence_logits, next_sentence_labels)
        return {"loss": loss} if self.training else {"loss": loss, "logits": logits, "sentence_logits": sentence_logits}
