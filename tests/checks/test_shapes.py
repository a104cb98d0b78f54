"""The check `shapes`: what it catches, how torch.compile is called for it, and what it refuses."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import runner
from runner.errors import InvalidInput
from runner.protocol.shapes import Resize
from runner.workload.resizing import resized
from tests.models.hf.support import tiny
from tests.plugins import shaped
from tests.support import ROOT, command, custom, matches, plan, read_result, run_job

SGD = runner.Optimizer("sgd", lr=0.1, momentum=0.9)
MODES = pytest.mark.parametrize("optimizer", [None, SGD], ids=["infer", "train"])
OWN_BATCH = ("model=custom", "model.factory=tests.plugins.shaped.with_batch")
FLEXIBLE = ("device=cpu", "device._target_=tests.plugins.shaped.Flexible")


def sample(length=6, rows=2):
    return torch.randn(rows, length, 8, generator=torch.Generator().manual_seed(length))


def check(lengths=(7, 10), model=None, first=None, **keys):
    others = [sample(length) for length in lengths]
    return runner.check(model or shaped.model(), sample() if first is None else first, other_samples=others, **keys)


def compiled_by(name):
    shaped.GRAPHS.clear()
    return {"device": "torch", "compiler": f"tests.plugins.shaped.{name}"}


def symbolic_graphs():
    return [is_symbolic for is_symbolic, _ in shaped.GRAPHS]


@MODES
@pytest.mark.parametrize(
    ("device", "note"),
    [
        (shaped.Flexible, "one program took them all"),
        (shaped.Static, "static shapes, so it compiled a program for each"),
    ],
)
def test_a_correct_device_is_matched_and_says_what_it_compiled(device, note, optimizer):
    result = check(device=device, optimizer=optimizer)
    assert result.evidence == "matched", result
    assert note in result.checks["shapes"].notes[-1]
    assert result.provenance.shapes["other sample 2"] == {"input_0": "float32[2, 10, 8]"}


@MODES
@pytest.mark.parametrize(
    ("device", "fault", "where"),
    [
        (shaped.Flexible, "on_return", "at the sample's own shape, the second time"),
        (shaped.Flexible, "after_shrinking", "at the sample's own shape, the second time"),
        (shaped.Flexible, "keyed_on_the_length", "at other sample 2, the second time"),
        (shaped.Flexible, "wide_at_odd_lengths", "at other sample 1 (input_0 float32[2, 7, 8]): output"),
        (shaped.Static, "at_odd_lengths", "at other sample 1 (input_0 float32[2, 7, 8])"),
    ],
)
def test_a_failure_names_the_shape(device, fault, where, optimizer):
    result = check(device=device, fault=fault, optimizer=optimizer, layers=False)
    assert result.checks["parity"].passed
    assert result.message.startswith(f"shapes: {where}")
    assert result.evidence == "ran"


@pytest.mark.slow
def test_layers_follows_a_fault_of_the_symbolic_backward_pass():
    result = check([7], optimizer=SGD, **compiled_by("wrong_gradient"))
    assert "0.weight" in result.checks["shapes"].reason
    assert result.checks["layers"].reason.startswith("at other sample 1, 1 (GELU) backward")


def test_in_16_bits_layers_runs_at_each_shape():
    result = check(device=shaped.Static, optimizer=SGD, arithmetic="bf16")
    assert result.evidence == "matched", result
    assert result.checks["layers"].notes[-1] == "also run at other sample 1, other sample 2"


@pytest.mark.slow
def test_locate_follows_to_the_shape_and_its_reproducers_show_the_fault(monkeypatch):
    result = check(locate=True, folder="out", **compiled_by("wrong_tail"))
    assert (result.located.module, result.located.operator) == ("1", "gelu")
    assert result.located.message.startswith("at input_0 float32[2, 7, 8]")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for script in ("repro.py", "standalone/run.py"):
        done = subprocess.run([sys.executable, Path("out/repro", script)], capture_output=True, text=True)
        assert "FAILS" in done.stdout, done


@pytest.mark.slow
def test_a_shape_that_does_not_compile_is_an_error_that_is_located():
    result = check([7], locate=True, **compiled_by("lacks_symbolic_gelu"))
    assert result.message.startswith("at other sample 1: ")
    assert "no kernel for symbolic sizes" in result.message
    assert result.located.module == "1"


@pytest.mark.slow
def test_a_crash_is_located_at_its_shape():
    device = "device=torch", "device.compiler=tests.plugins.shaped.aborts_at_symbolic_gelu"
    model = "model=custom", "model.factory=tests.plugins.shaped.only_gelu"
    command(*model, *device, "mode.shapes.length=7", "locate=true", "tracking=false", "hydra.run.dir=out")
    assert read_result()["verdict"] == "crashed"
    assert read_result()["located"]["message"].startswith("at input float32[2, 7, 8]")


@pytest.mark.slow
def test_the_manuals_python_runs():
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/shapes.md").read_text(), re.DOTALL)[1], {})


@pytest.mark.parametrize(
    ("dynamic", "graphs"), [(None, [False, True]), (False, [False, False, False]), (True, [True])], ids=str
)
def test_dynamic_is_torchs_own_and_recompiles_are_counted(dynamic, graphs):
    device = ("device=torch", "device.compiler=tests.plugins.shaped.recording", "mode.layers=false")
    shaped.GRAPHS.clear()
    value = "null" if dynamic is None else dynamic
    result = matches(*OWN_BATCH, *device, "mode.shapes.length=[7,10]", f"device.dynamic={value}", "device.mode=fast")
    assert [(each, {"mode": "fast"}) for each in graphs] == shaped.GRAPHS
    assert result.metrics["recompiles"] == len(graphs) - 1


def test_the_shapes_of_one_job_do_not_reach_the_next():
    for length in (6, 9):
        assert check([7], first=sample(length), layers=False, **compiled_by("recording"))
        assert symbolic_graphs() == [False, True]


@MODES
def test_a_mark_on_the_sample_takes_effect_in_every_program(optimizer):
    torch._dynamo.mark_dynamic(marked := sample(), 1, min=2, max=64)
    result = check([], first=marked, optimizer=optimizer, **compiled_by("recording"))
    assert result.evidence == "matched", result
    assert symbolic_graphs() == [True, True]  # the job's own, and that of `layers`


def test_a_dynamic_executable_of_the_api_takes_other_shapes():
    with runner.compile(model := shaped.model(), sample(), dynamic=True, **compiled_by("recording")) as step:
        torch.testing.assert_close(step(sample(9)), model(sample(9)))
    assert symbolic_graphs() == [True]


@pytest.mark.slow
def test_the_limit_of_recompiles_is_an_error():
    result = check(range(7, 16), dynamic=False, **compiled_by("recording"))
    assert result.message.startswith("at other sample 8: torch.compile has compiled the step again 8 times")


def test_a_graph_break_at_a_further_shape_is_a_fallback():
    model, keys = shaped.model(shaped.BreaksWhenLong()), {"layers": False, "allow_fallback": False}
    result = check([7], model, **keys, **compiled_by("recording"))
    assert result.checks["no_fallback"].passed is False


def test_a_program_with_dropout_is_given_the_shapes_too():
    keys = {"device": shaped.Flexible, "optimizer": SGD, "layers": False}
    result = check(model=shaped.model(nn.Dropout(0.1)), fault="in_dropout_at_odd_lengths", **keys)
    assert "the job's own program leaves a NaN" in result.checks["shapes"].reason


class FadeAndMix(nn.Module):
    def forward(self, early, late):
        return early.mul_(0.5) + late


def test_another_sample_keeps_its_overlap():
    signal = torch.arange(1.0, 9.0)
    apart, together = (signal[:6].clone(), signal[2:].clone()), (signal[:6], signal[2:])
    result = runner.check(FadeAndMix(), apart, other_samples=[together], device="torch", compiler="aot_eager")
    assert result.message.startswith("shapes: at other sample 1")
    with pytest.raises(InvalidInput, match=r"at other sample 1: the arguments .* share memory"):
        runner.check(FadeAndMix(), apart, other_samples=[together], device="onnxruntime")


def gelu(x, scale):
    return scale * functional.gelu(x)


def plain_gelu(x, scale):
    return scale * x * (1 + torch.erf(x / 2**0.5)) / 2


def check_pair(candidate, lengths=(7, 10), **keys):
    first, *others = [(sample(length).requires_grad_(), length) for length in (6, *lengths)]
    return runner.check(candidate, first, reference=plain_gelu, other_samples=others, hard_inputs=False, **keys)


@pytest.mark.parametrize("device", [None, shaped.Flexible, shaped.Static])
def test_a_pair_takes_other_samples_with_their_own_numbers(device):
    assert check_pair(gelu, device=device).checks["shapes"].passed
    result = check_pair(lambda x, scale: gelu(x, min(scale, 7)), device=device)
    assert result.message.startswith("shapes: at other sample 2 (x float32[2, 10, 8])")


def test_a_pair_goes_through_one_compiled_program():
    result = check_pair(gelu, [7], **compiled_by("wrong_gradient"))
    assert result.message.startswith("shapes: at other sample 1 (x float32[2, 7, 8]): the gradient of x")


def test_a_kernel_whose_table_only_grows_is_caught_in_the_second_round():
    longest = [0]

    def kernel(x, scale):
        longest[0] = max(longest[0], scale)
        return gelu(x, longest[0])

    assert "the second time" in check_pair(kernel, [7]).message


def test_a_kernel_that_is_wrong_only_while_it_tunes_itself_is_caught():
    tuned = {6}

    def kernel(x, scale):
        runs = 1 if x.shape[1] in tuned else 2  # each adds to the output
        tuned.add(x.shape[1])
        return runs * gelu(x, scale)

    assert check_pair(kernel).message.startswith("shapes: at other sample 1 (")


def test_a_candidate_that_its_user_has_compiled_never_passes_beyond_the_limit():
    candidate = torch.compile(lambda x, scale: gelu(x, scale), backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert "FailOnRecompileLimitHit" in check_pair(candidate).message


def test_nor_does_a_transform_that_compiles():
    def patch(model):
        model[1].forward = torch.compile(lambda x: plain_gelu(x, 1), backend="eager", dynamic=False)

    with torch._dynamo.config.patch(recompile_limit=2):
        assert "at other sample 2: FailOnRecompileLimitHit" in check(transform=patch).message


@pytest.mark.parametrize(
    ("model", "shapes", "expected"),
    [
        (custom("with_dropout"), "batch=3", {"batch 3": {"input": "float32[6, 3, 8, 8]", "label": "int64[6]"}}),
        (OWN_BATCH, "length=[6,9]", {"length 9": {"input": "float32[2, 9, 8]"}}),
    ],
)
def test_shapes_from_the_command_line_with_micro_batches(model, shapes, expected):
    training = ("mode=train", "batch_size=2", "mode.global_batch_size=4") if "batch" in shapes else ()
    result = matches(*model, "device=onnxruntime", f"mode.shapes.{shapes}", "mode.layers=false", *training)
    assert result.provenance["shapes"] == expected
    assert result.metrics["recompiles"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_model_of_text_is_given_tokens_of_each_length(name):
    result = matches(*tiny(name), *FLEXIBLE, "mode=train", "mode.shapes.length=[3,45]", "mode.layers=false")
    assert result.provenance["shapes"]["length 45"]["labels"] == "int64[2, 45]"


def test_resizing_keeps_the_layout_and_repeats_no_row():
    images = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    batch = {"images": images, "table": torch.randn(5)}
    larger = resized(batch, Resize("batch", (7,)))
    assert len(larger["images"].unique(dim=0)) == 7
    assert larger["table"] is batch["table"]
    scaled = resized(batch, Resize("size", (6, 9)))["images"]
    assert scaled.shape == (2, 3, 6, 9)
    assert scaled.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ("mode.shapes.batch=[0]", "takes integers from 1"),
        ("mode.shapes.size=[[1,2,3]]", "pairs of a height and a width"),
        ("mode.shapes.length=true", "takes integers from 1"),
        ("mode.shapes.batch=2 mode=generate", "KV cache of one shape"),
        ("mode.shapes.batch=2 mode=compile", "a program for one shape"),
    ],
)
def test_a_wrong_config_is_refused(overrides, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        plan(*overrides.split())


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"other_samples": [torch.randn(2, 6, 9)]}, "at other sample 1: the model fails in eager PyTorch"),
        ({"other_samples": [(sample(), sample())]}, "at other sample 1: it has input_0"),
        ({"other_samples": [sample().half()]}, "needs the names and types of input_0 float32"),
        ({"other_samples": sample()}, "must be a list of samples"),
        ({"shapes": {"size": 8}}, "at size 8x8: no input has a size"),
        ({"shapes": {"width": 8}}, "takes the keys batch, length and size"),
        ({"dynamic": True}, "name a backend"),
        ({"compiler": "inductor", "mode": "max_autotune"}, "Did you mean max-autotune"),
    ],
)
def test_wrong_keywords_are_refused(keys, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        runner.check(shaped.model(), sample(), device="torch", **keys)


@pytest.mark.parametrize(("device", "case"), [("Flexible", "dynamic_shapes"), ("Lenient", "static_shapes")])
@pytest.mark.parametrize(("fault", "passes"), [("right", True), ("at_odd_lengths", False)])
def test_conformance_judges_a_device_that_takes_other_shapes(device, case, fault, passes):
    keys = f"device._target_=tests.plugins.shaped.{device}", f"+device.fault={fault}"
    assert run_job("device=cpu", *keys, "mode=conformance").checks[case].passed is passes
