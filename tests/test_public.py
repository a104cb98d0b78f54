"""What people script against, and the manual's examples. A name may be added here, but never taken away."""

import dataclasses
import importlib
import re
import sys
from pathlib import Path

import pytest

from runner.protocol.result import EXIT_CODES, Result, settings_of
from runner.sweep.known_failures import read_known
from tests.support import ROOT, matches, plan

KEYS = {
    "": "batch_size seed timeout fail_fast retry_failed known_failures device.python device.activate device.index "
    "device.precision device.stand_in device.allow_fallback device.exclusive device.warm device.providers model.name "
    "model.pretrained model.checkpoint model.cache_dir model.num_classes data.workers mode.exporter mode.steps "
    "mode.epochs mode.repeat_batch mode.eval_batch_size mode.min_accuracy mode.tolerance optimizer.lr "
    "optimizer.momentum optimizer.weight_decay optimizer.warmup optimizer.max_grad_norm",
    "mode=compile": "executable cache_dir cache_limit_gb profile locate tracking device.threads data.on_error "
    "mode.target mode.export_weights mode.save_executable mode.reload mode.compare_steps",
    "device=cerebras": "device.mgmt_address device.mgmt_namespace device.validate_only",
    "device=torch": "device.type device.compiler device.imports",
    "device=inductor": "device.dynamic device.mode mode.shapes.batch mode.shapes.length mode.shapes.size",
    "device=iree": "device.target",
    "device=openvino": "device.target",
    "device=onnxruntime": "device.provider_libraries device.provider_options device.file model.quantize",
    "device=ipu": "device.ipu_version reference.device",
    "mode=train": "mode.checkpoint_every mode.resume mode.global_batch_size mode.device_iterations mode.replicas "
    "mode.parallel "
    "mode.nodes mode.node_rank mode.rendezvous mode.layers mode.require mode.gradients mode.surrogates model.transform",
    "model=bert_tiny data=text": "model.sequence_length model.mask_tokens model.dropout model.recompute model.hub_id "
    "model.layers model.hidden model.heads data.text data.vocab data.column",
    "model=hf model.name=llama model.args.a=1 mode=generate": "model.task model.shrink model.trust_remote_code "
    "model.recompute",
    "mode=train data=images data.path=.": "rerun objective mode.eval_every data.augment data.labels",
    "model=mnist_fp8": "model.checkpoint_key model.fp8 model.scale_metric model.scale data.path",
    "device=pfvm optimizer=adamw": "device.option_json device.num_compiler_threads device.backend optimizer.beta1 "
    "device.compile_keywords",
    "optimizer=custom optimizer.factory=a.b": "optimizer.factory optimizer.schedule device.compile_update",
    "model=custom model.factory=a.b data=images data.path=.": "model.factory model.input_shape data.path",
}
FIELDS = (
    "format verdict evidence stage message model mode device checks predictions losses metrics warnings crash "
    "known_failure config versions provenance mlflow_run_id cache_hit located loss_curves profile executable "
    "generated evaluations tags started_at finished_at quantization"
)
TYPES = {
    "runner.devices.base": "Device Executable HostDriven Outcome Span",
    "runner.devices.graph": "GraphDevice Session",
    "runner": "check compile load register_export Compiled Optimizer",
    "runner.origins": "Origin",
    "runner.model": "Model InputSpec",
    "runner.data": "Dataset DataRequest",
    "runner.step": "Step State assign snapshot",
    "runner.errors": "InvalidInput DeviceUnavailable VersionMismatch",
}
MANUAL = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))


def undocumented(names):
    return [name for name in names if f"`{name}`" not in MANUAL]


@pytest.mark.parametrize(("overrides", "keys"), KEYS.items())
def test_config_keys(overrides, keys):
    assert set(keys.split()) <= settings_of(plan(*overrides.split()).resolved).keys()
    assert undocumented(keys.split()) == []


def test_result_fields_and_exit_codes():
    assert {field.name for field in dataclasses.fields(Result)} == set(FIELDS.split())
    assert undocumented(FIELDS.split()) == []
    verdicts = "passed failed invalid unavailable error crashed timeout mismatch interrupted"
    assert [EXIT_CODES[verdict] for verdict in verdicts.split()] == [0, 1, 2, 3, 4, 4, 4, 5, 130]


@pytest.mark.parametrize(("module", "names"), TYPES.items())
def test_plug_in_types(module, names):
    assert set(names.split()) <= set(dir(importlib.import_module(module)))
    assert undocumented([module, *names.split()]) == []


def test_the_manuals_own_models_and_device_work(monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text()
    for name, content in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    for folder in (".", "plugins"):
        monkeypatch.syspath_prepend(Path(folder).absolute())
    commands = re.findall(r"^    python -m runner (?:--config-dir plugins )?(.*)", page, re.MULTILINE)
    assert len(commands) == 5
    for command in commands:
        matches(*command.replace("'", "").split())


def test_the_manuals_python_runs():
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/executables.md").read_text(), re.DOTALL)[1], {})
    assert Path("model.exec").exists()


@pytest.mark.slow
def test_the_manuals_replacements_work(monkeypatch):
    names = {}
    page = "".join(
        (ROOT / f"docs/{name}.md").read_text() for name in ("replacements", "patched-models", "own-operators")
    )
    for code in re.findall(r"```python\n(.*?)```", page + (ROOT / "README.md").read_text(), re.DOTALL):
        exec(code, names)
    for name in ("swiglu", "my_device", "my_kernel", "my_quantized_model"):
        names[f"test_{name}"]()
    Path("mine.py").write_text(re.search(r"# mine.py\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    matches(*re.search(r"python -m runner (.*?)\n\n", page.replace("\\\n", ""), re.DOTALL)[1].split(), "mode.steps=2")


@pytest.mark.slow
def test_the_manuals_optimizer_works(monkeypatch):
    page = (ROOT / "docs/optimizers.md").read_text()
    Path("mine.py").write_text(re.search(r"# mine.py\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    matches(*re.search(r"python -m runner (.*?)\n\n", page.replace("\\\n", ""), re.DOTALL)[1].split(), "mode.steps=3")


def test_the_manuals_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


def test_the_manuals_known_failures_are_valid():
    Path("known.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.DOTALL)[1])
    assert [entry.skip for entry in read_known(Path("known.yaml"))] == [False, True]
