"""A pretraining step of bert_tiny (batch 16, length 128) beside transformers' in eager mode. Needs a quiet machine."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import BertConfig, BertForPreTraining

BATCH, LENGTH, MASKS, STEPS, WARMUP, ROUNDS = 16, 128, 20, 12, 2, 3


def transformers_step_ms() -> float:
    config = BertConfig(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512)
    model = BertForPreTraining(config).train()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens, sentences = torch.randint(config.vocab_size, (BATCH, LENGTH)), torch.randint(2, (BATCH,))
    labels = tokens.masked_fill(torch.arange(LENGTH) >= MASKS, -100)
    seconds = []
    for _ in range(STEPS):
        started = time.perf_counter()
        model(tokens, torch.ones_like(tokens), labels=labels, next_sentence_label=sentences).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds[WARMUP:])


def runner_step_ms(device: str) -> float:
    job = ["experiment=bert_pretrain", f"device={device}", f"batch_size={BATCH}", f"mode.steps={STEPS}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "runner", *job, "hydra.run.dir=out"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return float(json.loads(Path(folder, "out", "result.json").read_text())["metrics"]["step_ms_p50"])


def main() -> None:
    names = ("transformers", "device=cpu", "device=onnxruntime")
    timed = [(transformers_step_ms(), runner_step_ms("cpu"), runner_step_ms("onnxruntime")) for _ in range(ROUNDS)]
    for name, times in zip(names, zip(*timed, strict=True), strict=True):
        ratio = statistics.median(theirs / own for (theirs, _, _), own in zip(timed, times, strict=True))
        print(f"{name}: {statistics.median(times):.0f} ms ({min(times):.0f} to {max(times):.0f}), {ratio:.1f}x")


if __name__ == "__main__":
    main()
