"""`model.transform`: only the device's side changes, and the original is the reference."""

import sys

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama

import runner
from runner.errors import InvalidInput
from runner.storage.results import read_tensors
from tests.models.hf.support import tiny
from tests.plugins import replacements
from tests.plugins.replacements import FusedNorm, net
from tests.support import colour_folders, failure, matches, plan, run_job

SGD = runner.Optimizer("sgd", lr=0.01)
NET = ("model=custom", "model.factory=tests.plugins.replacements.net", "model.input_shape=[8]", "mode.steps=3")
LLAMA = tiny("llama", "device=cpu", "mode.steps=3", "model.sequence_length=16", "data=synthetic")
slow = pytest.mark.slow


def transform(name, **arguments):
    keys = [f"model.transform_args.{key}={value}" for key, value in arguments.items()]
    return f"model.transform=tests.plugins.replacements.{name}", *keys


def blamed(result):
    rows = [row for row in read_tensors(result.folder) if (row["check"], row["result"]) == ("layers", "failed")]
    return {(row["module"], row["phase"]) for row in rows}


def checked(change, model=None, **keys):
    torch.manual_seed(0)
    return runner.check(model or net(), torch.randn(6, 8), transform=change, **{"steps": 3, **keys})


def test_each_wrong_norm_and_the_wrong_loss_are_named():
    result = run_job(*LLAMA, "mode=train", *transform("kernels", wrong="norm_loss"), "locate=true")
    layers = [f"model.layers.{n}.{name}_layernorm" for n in (0, 1) for name in ("input", "post_attention")]
    assert blamed(result) == {(name, "backward") for name in (*layers, "model.norm", "(loss)")}
    assert result.exit_code == 1
    assert result.provenance["at_fault"] == "replacement"
    assert set(result.located.others) == {*layers, "model.norm"}


@pytest.mark.parametrize(
    "keys",
    [
        ("mode=train",),
        ("mode=infer",),
        pytest.param(("mode=generate",), marks=slow),
        pytest.param(("mode=train", "device.precision=bf16"), marks=slow),
        pytest.param(("mode=train", "model.args.dtype=bfloat16"), marks=slow),
        pytest.param(("mode=train", "model.recompute=true"), marks=slow),
        pytest.param(("mode=train", "device=onnxruntime"), marks=slow),
    ],
)
def test_correct_kernels_match(keys):
    result = matches(*LLAMA, *keys, *transform("kernels"))
    assert result.checks["replacement"].passed
    assert result.checks["layers"].passed


@pytest.mark.parametrize(
    "keys",
    [
        ("mode=infer",),
        pytest.param(("mode=generate",), marks=slow),
        pytest.param(("mode=train", "model.recompute=true"), marks=slow),
        pytest.param(("mode=infer", "device=onnxruntime"), marks=slow),
        pytest.param(("mode=infer", "device=torch", "device.compiler=aot_eager"), marks=slow),
    ],
)
def test_a_patch_of_the_library_reaches_only_the_device(keys):
    plain = modeling_llama.rotate_half
    result = run_job(*LLAMA, *keys, *transform("rotary", wrong=True))
    assert {name for name, _ in blamed(result) if "layers" in name} == {f"model.layers.{n}.self_attn" for n in (0, 1)}
    assert result.provenance["at_fault"] == "replacement"
    matches(*LLAMA, *keys, *transform("rotary"))
    assert modeling_llama.rotate_half is plain


@pytest.mark.parametrize("keys", [(), pytest.param(("mode.global_batch_size=4",), marks=slow)])
def test_a_fused_loss_needs_no_logits(keys):
    plain = modeling_llama.LlamaForCausalLM.forward
    fused = matches(*LLAMA, "mode=train", *keys, *transform("fused_loss"))
    assert modeling_llama.LlamaForCausalLM.forward is plain
    assert fused.losses == pytest.approx(run_job(*LLAMA, "mode=train", *keys).losses, rel=1e-4)


@slow
def test_a_loss_that_ignores_the_other_micro_batches_fails():
    failure("parity", *LLAMA, "mode=train", "mode.global_batch_size=8", *transform("kernels"))


@slow
@pytest.mark.parametrize("mode", ["infer", "train", "generate"])
def test_sdpa_matches_eager_attention(mode):
    matches(
        *LLAMA,
        f"mode={mode}",
        "model.args.attn_implementation=eager",
        "data=samples",
        "model.sequence_length=32",
        *transform("attention"),
    )


@slow
def test_experts_that_are_chosen_for_padding_do_not_count():
    keys = ("device=cpu", "mode=generate", "mode.steps=2", "model.args.attn_implementation=eager")
    matches(*tiny("mixtral", *keys), *transform("attention"))


class TestWeights:
    @slow
    def test_merged_ones_train_and_are_saved_as_the_original_has_them(self):
        keys = (*LLAMA, "mode=train", "mode.repeat_batch=false", "optimizer=sgd", "mode.compare_steps=2")
        merged, plain = matches(*keys, *transform("merged")), run_job(*keys)
        found, expected = (safetensors.torch.load_file(each.folder / "weights.safetensors") for each in (merged, plain))
        torch.testing.assert_close(found, expected)
        resumed = matches(*keys, *transform("merged"), "mode.steps=4", f"mode.resume={merged.folder}")
        assert resumed.losses[:3] == merged.losses

    @slow
    def test_an_executable_of_merged_ones_is_compared_with_the_original(self):
        keys = (*LLAMA, "mode=train", "device=onnxruntime", *transform("merged"))
        saved = matches(*keys, "mode.save_executable=true").executable
        assert matches(*keys, f"executable={saved}").losses[0] < run_job(*keys).losses[0]
        assert plan(f"executable={saved}").job.transform is None

    def test_a_merged_module_is_judged_as_a_unit(self):
        result = run_job(*LLAMA, "mode=infer", *transform("merged", wrong="scale"))
        assert blamed(result) == {(f"model.layers.{number}.mlp", "forward") for number in (0, 1)}

    @pytest.mark.parametrize(
        ("keys", "complaint"),
        [
            ({"declared": False}, "lacks the original's model.layers.0.mlp.gate_proj.weight"),
            ({"wrong": "order"}, "other values than the original in model.layers.0.mlp.gate_proj.weight"),
        ],
    )
    def test_one_that_is_not_accounted_for_fails_by_name(self, keys, complaint):
        result = run_job(*LLAMA, "mode=train", *transform("merged", **keys))
        assert result.exit_code == 1
        assert complaint in result.message

    @pytest.mark.parametrize(
        ("change", "complaint"),
        [
            (lambda model: model.head.reset_parameters(), "other values than the original in head.bias, head.weight"),
            (lambda model: model.first.bias.requires_grad_(False) is None or None, "original trains first.bias"),
            (lambda model: model.register_parameter("gain", nn.Parameter(torch.ones(1))), "accounts for gain"),
            (lambda model: setattr(model, "head", nn.Linear(16, 8)), "head.weight has the shape [8, 16]"),
        ],
    )
    def test_other_changes_of_them_fail_by_name(self, change, complaint):
        assert complaint in checked(change, optimizer=SGD).message

    def test_one_may_be_stored_in_another_form_under_its_own_name(self):
        class Offset(FusedNorm):
            def forward(self, x):
                return replacements.RmsNorm.apply(x, 1 + self.weight, self.eps, self.wrong)

            def original_weights(self, weights):
                return {"weight": 1 + weights["weight"]}

        def change(model, wrong):
            replacements.swap(model, "RMSNorm", lambda norm: Offset(nn.Parameter(norm.weight - 1), wrong=wrong))

        assert checked(change, transform_args={"wrong": False}, optimizer=SGD)
        assert "blocks.1.norm backward" in repr(checked(change, transform_args={"wrong": True}, optimizer=SGD))

    @pytest.mark.parametrize("eps", [1e-5, 1e-2])
    def test_a_folded_batch_norm_leaves_the_original_its_own(self, eps):
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        model(3 * torch.randn(16, 8))

        def fold(model):
            own = [*model[:2].state_dict()]
            model[1].eps = eps
            model[0], model[1] = nn.utils.fuse_linear_bn_eval(model[0], model[1]), nn.Identity()
            model.original_weights = lambda weights: dict.fromkeys(own)

        assert bool(checked(fold, model.eval())) == (eps == 1e-5)


class TestChangingNothing:
    @pytest.mark.parametrize("device", ["cpu", "onnxruntime"])
    def test_is_not_matched(self, device):
        result = run_job(*NET, f"device={device}", *transform("nothing"))
        assert result.evidence == "ran"
        assert result.exit_code == 1
        assert "it changes nothing" in result.message

    def test_nor_is_a_kernel_that_falls_back_to_the_original(self):
        def falling_back(model):
            plain = model.head.forward
            model.head.forward = lambda x: functional.linear(x, model.head.weight) if x.is_cuda else plain(x)

        assert "it changes nothing" in checked(falling_back).message

    @slow
    @pytest.mark.parametrize("in_place", [False, True])
    def test_compiling_a_part_is_a_change_and_that_part_stays_compiled(self, in_place):
        def doubling(graph, inputs):
            return lambda *arguments: [2 * x for x in graph(*arguments)]

        def compiling(model, backend):
            if in_place:
                model.blocks[1].compile(backend=backend)
            else:
                model.blocks[1].forward = torch.compile(model.blocks[1].forward, backend=backend)

        assert checked(compiling, transform_args={"backend": "aot_eager"}, optimizer=SGD)
        torch._dynamo.reset()
        assert checked(compiling, transform_args={"backend": doubling}).checks["parity"].passed is False


def test_a_wrapped_forward_runs_on_the_weights_of_each_copy():
    def wrapping(model):
        plain = model.head.forward
        model.head.forward = lambda x: plain(x * 2) / 2 + model.head.bias / 2

    assert checked(wrapping, optimizer=SGD)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_scale_that_moves_to_the_next_module_is_no_fault(precision):
    def moving(model):
        for block in model.blocks:
            block.norm.register_forward_hook(lambda module, arguments, y: 2 * y)
            block.up.forward = lambda x, up=block.up: functional.linear(x / 2, up.weight, up.bias)

    result = checked(moving, optimizer=SGD, precision=precision)
    assert result, result


@pytest.mark.parametrize(
    ("rate", "complaint"), [(0.1, None), (0.0, "only the original draws"), (0.2, "keep rate of 0.8")]
)
@pytest.mark.slow
def test_dropout_must_stay_as_it_is(rate, complaint):
    def change(model):
        replacements.norms(model)
        replacements.swap(model, "Dropout", lambda _: nn.Dropout(rate))

    result = checked(change, net(0.1), optimizer=SGD)
    assert complaint in result.message if complaint else result


@pytest.mark.slow
def test_one_lost_dropout_is_found_and_a_mask_by_hand_is_not_accused():
    def losing(model):
        model.blocks[1].dropout = nn.Identity()

    def by_hand(model):
        for block in model.blocks:
            block.dropout.forward = lambda x: x * (torch.rand_like(x) > 0.1) / 0.9

    assert (
        "it draws 96 elements at a keep rate of 0.9, and the original 192"
        in checked(losing, net(0.1), optimizer=SGD).message
    )
    assert checked(by_hand, net(0.1), optimizer=SGD).checks["parity"].status == "not run"


def test_a_backward_pass_that_forgets_its_mask_fails():
    class Forgetful(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: functional.dropout(x, 0.1))
        backward = staticmethod(lambda ctx, incoming: incoming)

    def change(model):
        for block in model.blocks:
            block.dropout.forward = Forgetful.apply

    assert checked(change, net(0.1), optimizer=SGD).checks["gradients"].passed is False


def test_a_norm_that_ignores_its_weight_fails_though_that_is_all_ones():
    def ignoring(model):
        model.blocks[0].norm.forward = lambda x: functional.rms_norm(x, [16], eps=1e-6)

    assert "blocks.0.norm forward" in repr(checked(ignoring))


def test_a_new_backward_pass_alone_is_a_change():
    def change(model):
        plain = replacements.RmsNorm.backward
        replacements.RmsNorm.backward = staticmethod(lambda ctx, incoming: plain(ctx, 1.01 * incoming))

    assert "norm backward" in repr(checked(change, net(fused="right"), optimizer=SGD))


@pytest.mark.parametrize(
    "source",
    [
        "functional.gelu = wrong\ndef patch(model): norms(model)",
        "def patch(model):\n norms(model)\n if not hasattr(functional, '_plain'):\n"
        "  functional._plain, functional.gelu = functional.gelu, wrong",
        "def patch(model):\n norms(model)\n"
        " model.first.register_forward_pre_hook(lambda *_: setattr(functional, 'gelu', wrong))",
    ],
    ids=["at import", "only once", "in the first call"],
)
@pytest.mark.slow
def test_a_patch_is_there_in_each_check_and_never_outside(source, tmp_path, monkeypatch):
    head = "from torch.nn import functional\nfrom tests.plugins.replacements import norms\nwrong = functional.silu\n"
    (tmp_path / "patching.py").write_text(head + source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "patching", raising=False)
    plain = functional.gelu
    for _ in range(2):
        assert checked("patching.patch").checks["parity"].passed is False
        assert functional.gelu is plain


@slow
@pytest.mark.parametrize("whole", [False, True])
def test_torch_compile_is_a_transform(whole):
    def compiling(model):
        if whole:
            return torch.compile(model, backend="aot_eager")
        model.blocks[1] = torch.compile(model.blocks[1], backend="aot_eager")
        return model

    assert (result := checked(compiling)), result


def test_a_model_that_its_user_has_compiled_is_checked_without_that():
    (model := net()).compile(backend=lambda graph, inputs: 1 / 0)
    assert runner.check(model, torch.randn(6, 8), device="onnxruntime")


def test_a_change_that_cannot_be_undone_is_refused():
    hooks = []

    def everywhere(model):
        hooks.append(
            nn.modules.module.register_module_forward_hook(
                lambda module, _, y: y * 1.5 if type(module) is nn.Linear else y
            )
        )

    try:
        assert "changes what the original computes too" in checked(everywhere).message
    finally:
        hooks[0].remove()


def test_the_callers_model_and_libraries_stay_as_they_were_after_an_error():
    model, plain = net(), functional.gelu

    def failing(model):
        functional.gelu, model.head = torch.relu, None
        raise ValueError("no kernel")

    with pytest.raises(InvalidInput, match="the transform fails: ValueError: no kernel"):
        checked(failing, model)
    assert functional.gelu is plain
    assert model.head is not None


@slow
def test_a_fault_of_the_device_is_not_blamed_on_the_replacement():
    keys = ("device=simulated", "device._target_=tests.plugins.replacements.Doubling")
    result = run_job(*NET, *keys, *transform("norms"), "locate=true")
    assert result.provenance["at_fault"] == "device"
    assert result.located.module == "head"


@slow
def test_the_evaluation_runs_the_replacement_too():
    colour_folders("data/train"), colour_folders("data/val")
    keys = ("model=timm", "model.name=test_vit", "model.pretrained=false", "data=images", "data.path=data")
    result = matches(*keys, "device=cpu", "mode=train", "mode.epochs=2", "batch_size=4", *transform("unfused"))
    assert result.checks["evaluation"].passed


@slow
def test_two_modules_train_side_by_side_from_the_candidates_weights():
    sample = torch.randn(6, 8)
    assert runner.check(net(fused="right"), sample, reference=net(), optimizer=SGD, steps=3)
    wrong = runner.check(net(fused="wrong"), sample, reference=net(), optimizer=SGD, steps=3, device="onnxruntime")
    assert "blocks.0.norm backward" in repr(wrong)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.transform_args.a=1"], "name that with model.transform"),
        (["model.transform=tests.plugins.replacements.absent"], "has no absent"),
        ([*transform("norms", typo=1)], "unexpected keyword argument 'typo'"),
        (["model.transform=builtins.id"], "must return a module or None"),
    ],
)
def test_bad_input_is_refused(keys, message):
    try:
        result = run_job(*NET, *keys)
    except InvalidInput as error:
        found = str(error)
    else:
        found = result.message if result.exit_code == 2 else ""
    assert message in found
