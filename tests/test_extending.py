"""What a plug-in declares, and the recipes of docs/architecture.md."""

import re
import sys
import types
from pathlib import Path

import pytest

from runner import tasks
from runner.config import command_line
from runner.errors import InvalidInput
from runner.protocol import result as result_module
from tests.support import ROOT, matches, passes, plan, run_job

LINEAR = ("model=linear", "model.input_shape=[4]", "model.num_classes=3")
DEVICE = """
_target_: declared.Mine
firmware: null
lanes: 4
_types_: {firmware: path, lanes: {type: int, gt: 0, limit: 64}}
_libraries_: [json]
"""
CLASS = """
from runner.devices.eager import Eager

class Mine(Eager):
    def __init__(self, settings, firmware, lanes):
        super().__init__(settings)
        self.keys = {"firmware": firmware, "lanes": lanes}

    def details(self):
        return self.keys
"""


@pytest.fixture
def declared(monkeypatch):
    Path("plugins/device").mkdir(parents=True)
    Path("plugins/device/declared.yaml").write_text(DEVICE)
    Path("plugins/declared.py").write_text(CLASS)
    monkeypatch.syspath_prepend(Path("plugins").absolute())


def test_declared_keys_are_converted_and_declared_libraries_are_recorded(declared):
    Path("a, [b]").touch()
    overrides = command_line.parse(["--config-dir", "plugins", "device=declared", "device.firmware=a, [b]"]).overrides
    result = passes(*overrides, "device.lanes='8'", *LINEAR)
    assert (result.provenance["firmware"], result.provenance["lanes"]) == (str(Path("a, [b]").absolute()), 8)
    assert "json" in result.versions
    assert not {"_types_", "_libraries_"} & plan("device=declared").resolved["device"].keys()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("device.lanes=many", "device.lanes=many: it should be a valid integer"),
        ("device.lanes=65", "the limit is 64"),
        ("device.firmware=absent", "does not exist"),
        ("device._types_.firmware=file", "device._types_.firmware"),
    ],
)
def test_a_value_that_breaks_a_declaration_is_refused(declared, override, message):
    with pytest.raises(InvalidInput, match=message):
        plan("device=declared", override)


def test_a_subclass_that_compiles_in_its_own_way_has_no_replicas(declared, monkeypatch):
    monkeypatch.setattr("declared.Mine.compile", lambda self, step, folder: None)
    result = run_job("device=declared", *LINEAR, "mode=train", "mode.replicas=2")
    assert (result.verdict, result.message) == ("invalid", "device=declared does not support mode.replicas here")


def recipe(file, monkeypatch):
    """The manual's example, as the module that it would be."""
    page = (ROOT / "docs" / "architecture.md").read_text()
    module = types.ModuleType(file.removesuffix(".py").replace("/", "."))
    exec(re.search(rf"```python\n# {file}\n(.*?)```", page, re.DOTALL)[1], vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_the_recipe_for_a_task(monkeypatch):
    monkeypatch.setitem(tasks.TASKS, "autoencoding", recipe("runner/tasks/autoencoding.py", monkeypatch).Autoencoding)
    monkeypatch.setattr("runner.model.InputSpec.task_name", "autoencoding")
    result = matches("model=linear", "model.input_shape=[4]", "model.num_classes=4", "mode=train")
    assert result.losses[-1] < result.losses[0]
    assert result.predictions == []


@pytest.mark.parametrize(("fault", "passed"), [("device.fault=null", True), ("device.fault=nan_output", False)])
def test_the_recipe_for_a_check(monkeypatch, fault, passed):
    recipe("runner/checks/zeros.py", monkeypatch)
    monkeypatch.setitem(result_module.ISOLATED_CHECKS, "zeros", ("infer",))
    assert run_job("device=faulty", fault, *LINEAR).checks["zeros"].passed is passed


def test_the_first_steps_pass_and_then_fail_at_the_layer_that_they_name(monkeypatch):
    page = (ROOT / "docs" / "first-steps.md").read_text()
    Path("first.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(Path.cwd())
    job = re.search(r"MINE='(.*)'", page)[1].replace("mine.", "first.").split()
    matches(*job)
    assert run_job(*job, "mode.exporter=legacy").checks["layers"].reason in page
