import sys
import types

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from runner.host.patches import Recorder

SOURCE = """
FUSED, KERNEL, TABLE = False, None, {"act": abs}
def helper(): return "plain"
class Base:
    def run(self): return "plain"
class Derived(Base): pass
"""


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("a_library")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_each_kind_of_patch_is_in_force_only_while_it_is_applied(library):
    def state():
        own = library.FUSED, library.KERNEL, library.TABLE["act"], library.helper, library.Derived.run
        return *own, torch.nn.functional.silu, torch.Tensor.relu, ALL_ATTENTION_FUNCTIONS["sdpa"]

    before = state()
    with Recorder() as recorder:
        library.FUSED = True
        library.KERNEL = library.TABLE["act"] = library.helper = library.Derived.run = round
        torch.nn.functional.silu = torch.Tensor.relu = ALL_ATTENTION_FUNCTIONS["sdpa"] = round
    assert state() == before
    assert "run" not in vars(library.Derived)
    with recorder.patches.applied(), recorder.patches.applied():
        assert state() == (True, *[round] * 7)
    assert state() == before


def test_a_module_that_is_imported_first_and_then_patched_is_left_as_it_set_itself_up(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("helper = abs\nimport late_part\nhelper = min\n")
    (tmp_path / "late_part.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with Recorder() as recorder:
        import late_library

        late_library.helper = max
    assert late_library.helper is min
    with recorder.patches.applied():
        assert late_library.helper is max


def test_torchs_own_counters_go_on(library):
    with Recorder() as recorder:
        first = torch.nn.Identity().register_forward_hook(print)
        library.new_name = round
    assert torch.nn.Identity().register_forward_hook(print).id > first.id
    assert library.new_name is round
    with recorder.patches.applied():
        assert torch.nn.Identity().register_forward_hook(print).id > first.id + 1
