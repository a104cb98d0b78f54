"""The manual's commands, page by page and in order, through a shell. Some download weights."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, colour_folders, write_digits

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need hardware, a server, Optuna, Google's records or a placeholder filled in. Other tests run own models.
NOT_HERE = re.compile(
    r"device=(pfvm|ipu|cerebras)|option_json|runner (ui|diff)|\.\.\.|bert_records|--config-dir|optuna"
    r"|custom|MINE|mine\."
)
# A command that would take minutes runs with these values in place of its own.
SHORTENED = {
    "resnet1*": "model.name=test_resnet mode.steps=2",
    "zoo.txt": "model.name=test_resnet mode.steps=2",
    "vit_tiny": "model.name=test_vit model.pretrained=false",
    "mnist_fp8": "model.scale_metric=amax data.path=digits mode.epochs=30",
    "distilgpt2": "mode.layers=false mode.steps=4",
    "model.shrink": "model.name=mixtral mode.steps=3 mode.layers=false",
    "model.lora": "model.name=llama",
    "reviews.csv": "model.name=bert",
    "bert_base": "model=bert_tiny",
    "model.quantize": "batch_size=2 device.options.session.x64quantprecision=1",  # for CPUs without VNNI too
}


def commands(page):
    text = page.read_text().replace("\\\n", " ")
    return [
        line
        for line in re.findall(r"^    (python -m runner.*?)(?: +#.*)?$", text, re.MULTILINE)
        if not NOT_HERE.search(line)
    ]


@pytest.mark.usefixtures("mlflow")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_each_command_passes(page):
    for folder in ("photos", "flowers", "val"):
        colour_folders(folder, each=3)
    write_digits("digits")
    Path("reviews.csv").write_text("sentence,label\n" + "A fine film,good\nDull and slow,bad\n" * 8)
    env = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "PYTHONPATH": str(ROOT)}
    for line in commands(page):
        less = " ".join(more for mark, more in SHORTENED.items() if mark in line)
        for override in less.split():
            line = re.sub(rf" '?{re.escape(override.partition('=')[0])}=\S+", "", line)
        done = subprocess.run(f"{line.replace('~/', '')} {less}", shell=True, env=env, capture_output=True, text=True)
        assert done.returncode == 0, (line, done.stdout[-2000:], done.stderr[-2000:])
