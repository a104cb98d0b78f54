"""The wheel in a new environment, away from the checkout. It borrows this environment's libraries, which are 6 GB."""

import email
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from packaging.specifiers import SpecifierSet

import runner
from tests.support import ROOT, TINY_RESNET, read_result


def test_the_wheel_has_one_name_and_every_file_and_runs_the_main_job():
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]
    for name in tracked:  # a copy, as setuptools builds in the source's folder
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, Path("source", name))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "./source"], check=True)
    [wheel] = Path().glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    shipped = [name for name in tracked if name.startswith(("runner/", "conf/", "models/", "datasets/"))]
    assert packed == {f"runner/{name.removeprefix('runner/')}" for name in shipped}

    metadata = zipfile.ZipFile(wheel).read(f"runner-{runner.__version__}.dist-info/METADATA").decode()
    pythons = SpecifierSet(email.message_from_string(metadata)["Requires-Python"])
    assert list(pythons.filter(["3.10", "3.11", "3.13", "3.14"])) == ["3.11", "3.13"]  # Hydra fails on 3.14

    shutil.rmtree("source")
    venv.create("fresh", symlinks=True)
    subprocess.run([*pip, "--python", "fresh/bin/python", "install", "--no-deps", wheel], check=True)
    [packages] = Path("fresh/lib").glob("*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_paths()["purelib"])
    job = ["fresh/bin/runner", "device=mncore2", "mode=train", *TINY_RESNET, "hydra.run.dir=out"]
    subprocess.run(job, check=True, env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"})
    assert read_result()["evidence"] == "matched"
    assert f"{packages}/runner/modes/train.py" in Path("out/inputs.json").read_text()
    assert str(ROOT / "runner") not in Path("out/inputs.json").read_text()
