"""A language model with gradient checkpointing trains on a graph device as it does in eager PyTorch."""

import pytest

from tests.support import matches

LLAMA = ("model=hf", "model.name=llama", "model.shrink=true", "model.sequence_length=16", "batch_size=2")
TRAIN = ("device=onnxruntime", "mode=train", "mode.steps=50", "optimizer=adamw", "optimizer.lr=0.003")
LORA = ("model.lora.r=4", "model.lora.init_lora_weights=false")
DROPOUT = ("model.args.attention_dropout=0.1",)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [(), (*LORA, *DROPOUT, "model.lora.lora_dropout=0.1")], ids=["plain", "lora_dropout"])
def test_fifty_steps(keys):
    recomputed = matches(*LLAMA, *TRAIN, *keys, "model.recompute=true", "mode.compare_steps=50")
    assert recomputed.loss_curves["device"] == pytest.approx(recomputed.loss_curves["reference"], rel=1e-3)
    # The curves are without dropout. With it, the masks are those of the graph that recomputes nothing.
    plain = matches(*LLAMA, *TRAIN, *keys, "mode.layers=false")
    assert recomputed.losses == pytest.approx(plain.losses, rel=1e-3)
