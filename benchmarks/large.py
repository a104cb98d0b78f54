"""The memory, the disk and the time that a checked job of a large language model takes."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks.measuring import ROOT

SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
MODELS = {  # Qwen2.5 0.5B and Llama 3.2 1B: the type, the sizes above, and the number of tokens
    "qwen": ("qwen2", (896, 24, 14, 2, 4864), 151_936),
    "llama": ("llama", (2048, 16, 32, 8, 8192), 128_256),
}
JOB = (
    *("model=hf", "model.name=model", "model.pretrained=false", "model.sequence_length=64", "batch_size=1"),
    *("data=synthetic", "device=torch", "device.compiler=eager", "hydra.run.dir=out"),
)
SAMPLE_EVERY_S = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("overrides", nargs="*", help="such as mode=train")
    parser.add_argument("--root", type=Path, default=ROOT, help="another checkout to measure")
    options = parser.parse_args()
    kind, sizes, tokens = MODELS[options.model]
    keys = dict(zip(SIZES, sizes, strict=True))
    config = transformers.AutoConfig.for_model(kind, **keys, vocab_size=tokens, tie_word_embeddings=True)
    with torch.device("meta"):
        weights = 4 * transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(Path(folder, "model"))
        started = time.perf_counter()
        peak = _peak_bytes([*JOB, *options.overrides], options.root, folder)
        seconds = time.perf_counter() - started
        result = json.loads(Path(folder, "out", "result.json").read_text())
    print(f"{result['verdict']}, {result['evidence']}: {peak / weights:.2f} copies of the weights, {seconds:.0f} s")


def _peak_bytes(overrides: list[str], root: Path, folder: str) -> int:
    """The most that the job's processes and files hold at one time. Nothing else may write to the disk meanwhile."""
    env = os.environ | {"PYTHONPATH": str(root), "RUNNER_CACHE_DIR": "cache", "TMPDIR": folder}
    used, peak = shutil.disk_usage(folder).used, 0
    job = psutil.Popen([sys.executable, "-m", "runner", *overrides], cwd=folder, env=env, stderr=subprocess.STDOUT)
    processes: list[psutil.Process] = [job]
    while job.poll() is None:
        with suppress(psutil.NoSuchProcess):
            if len(processes) == 1:  # looking for the worker takes enough time to slow its threads
                processes += [each for each in job.children(recursive=True) if "run" in each.cmdline()]
            # A mapped file counts once, on the disk.
            sizes = [process.memory_info() for process in processes]
            in_memory = sum(size.rss - size.shared for size in sizes)
            peak = max(peak, in_memory + shutil.disk_usage(folder).used - used)
        time.sleep(SAMPLE_EVERY_S)
    return peak


if __name__ == "__main__":
    main()
