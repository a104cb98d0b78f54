"""Functions for `mode.parallel`, right and wrong, for a Llama of transformers unless they say otherwise."""

import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

NORM = "model.layers.0.input_layernorm.weight"


def _fsdp(model, mesh, **options):
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, **options)


def _mlp_plan(**changed):
    return {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel(), **changed}


def _ddp_with(model, reduce):
    def hook(state, bucket):
        reduce(bucket.buffer())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    (wrapped := DistributedDataParallel(model)).register_comm_hook(None, hook)
    return wrapped


# Right ones.


def mlp_by_hand(model, mesh):
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh, _mlp_plan())


def sequence_parallel_norm(model, mesh):
    """The norm's gradient is a partial sum on each rank, which DTensor knows of."""
    for layer in model.model.layers:
        norm = layer.post_attention_layernorm
        by_tokens = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
        parallelize_module(norm, mesh, by_tokens)
        parallelize_module(norm, mesh, SequenceParallel())
        norm.register_forward_hook(lambda module, arguments, y: y.full_tensor())
    mlp_by_hand(model, mesh)


def fsdp_with_checkpoints(model, mesh):
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = checkpoint_wrapper(layer)
    _fsdp(model, mesh)


def fsdp_in_bfloat16(model, mesh):
    _fsdp(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))


def two_dimensions(model, mesh):
    grid = init_device_mesh(mesh.device_type, (mesh.size() // 2, 2), mesh_dim_names=("dp", "tp"))
    mlp_by_hand(model, grid["tp"])
    _fsdp(model, grid["dp"])


def scales_first_and_sums(model, mesh):
    """So each gradient within the model is a part of what one process has there."""

    def scale(module, arguments, logits):
        logits.register_hook(lambda gradient: gradient / mesh.size())

    model.lm_head.register_forward_hook(scale)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))


# Wrong ones.


def ddp_sums(model, mesh):
    return _ddp_with(model, dist.all_reduce)


def ddp_divides_twice(model, mesh):
    return _ddp_with(model, lambda flat: dist.all_reduce(flat.div_(mesh.size() ** 2)))


def fsdp_sums_in_one_block(model, mesh):
    _fsdp(model, mesh)
    model.model.layers[-1].set_gradient_divide_factor(1.0)
    model.model.layers[-1].set_force_sum_reduction_for_comms(True)


def nothing_is_reduced(model, mesh):
    pass


def ddp_forgets_a_norm(model, mesh):
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [NORM])
    return DistributedDataParallel(model)


def fsdp_forgets_a_norm(model, mesh):
    _fsdp(model, mesh, ignored_params={model.get_parameter(NORM)})


def only_the_first_rank_gets_the_mean(model, mesh):
    """Its weights are right after the first step, so parity alone would pass that."""

    def reduce(flat):
        dist.reduce(mean := flat / mesh.size(), 0)
        if dist.get_rank() == 0:
            flat.copy_(mean)

    return _ddp_with(model, reduce)


def tp_forgets_the_forward_sum(model, mesh):
    parallelize_module(model.model.layers[0].mlp, mesh, _mlp_plan(down_proj=RowwiseParallel(output_layouts=Partial())))


def tp_forgets_the_backward_sum(model, mesh):
    mlp = model.model.layers[0].mlp
    parallelize_module(mlp, mesh, {"gate_proj": ColwiseParallel(), "down_proj": RowwiseParallel()})
    mlp.up_proj.weight = nn.Parameter(distribute_tensor(mlp.up_proj.weight, mesh, [Shard(0)]))
    mlp.up_proj.forward = lambda x: functional.linear(x, mlp.up_proj.weight.to_local())


def tp_forgets_to_sum_a_norms_gradient(model, mesh):
    """Each rank applies the norm to its own tokens."""
    norm = model.model.layers[0].post_attention_layernorm

    def own_tokens(module, arguments):
        return DTensor.from_local(arguments[0], mesh).redistribute(mesh, [Shard(1)]).to_local()

    norm.register_forward_pre_hook(own_tokens)
    norm.register_forward_hook(lambda module, arguments, y: DTensor.from_local(y, mesh, [Shard(1)]).full_tensor())
    mlp_by_hand(model, mesh)


def _clip_by_the_local_norm(model):
    def clip(limit):
        shards = [p.grad.to_local() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()]
        norm = nn.utils.get_total_norm(shards)
        for shard in shards:
            shard.mul_((limit / (norm + 1e-6)).clamp(max=1))
        return norm

    model.clip_grad_norm_ = clip


def fsdp_clips_by_the_local_norm(model, mesh):
    _fsdp(model, mesh)
    _clip_by_the_local_norm(model)


def tp_clips_by_the_local_norm(model, mesh):
    mlp_by_hand(model, mesh)
    _clip_by_the_local_norm(model)


def tp_unties_the_head(model, mesh):
    parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))


def each_rank_takes_the_mean_of_its_tokens(model, mesh):
    def weigh(module, arguments, inputs, outputs):
        own = (inputs["attention_mask"].sum(1) - 1).sum().float()
        dist.all_reduce(mean := own / mesh.size())
        outputs.logits.register_hook(lambda gradient: gradient * mean / own)

    model.register_forward_hook(weigh, with_kwargs=True)
    return DistributedDataParallel(model)


def fsdp_keeps_gathered_weights(model, mesh):
    _fsdp(model, mesh, reshard_after_forward=False)
    model.model.layers[0].set_reshard_after_backward(False)


def one_shard_is_gathered_only_once(model, mesh):
    """The first rank's rows of one weight keep the values that they had."""
    layer = model.model.layers[0].mlp.up_proj
    first = layer.weight.detach().chunk(mesh.size())[0].clone()

    def forward(x):
        stale = torch.cat([first, layer.weight[len(first) :].detach()])
        return functional.linear(x, layer.weight + (stale - layer.weight.detach()))

    layer.forward = forward
    _fsdp(model, mesh)


def each_rank_loads_the_first_shard(model, mesh):
    layer = model.model.layers[0].mlp.up_proj
    first = layer.weight.detach().chunk(mesh.size())[0].clone()
    mlp_by_hand(model, mesh)
    layer.weight.detach().to_local().copy_(first)


# For any model.


def plain_shards(model, mesh):
    first = next(each for each in model.modules() if isinstance(each, nn.Linear))
    first.weight = nn.Parameter(first.weight.detach().chunk(mesh.size())[dist.get_rank()])


def draws_its_own_masks(model, mesh):
    """As tensor parallelism does if each rank has its own seed."""
    model.register_forward_pre_hook(lambda *_: torch.manual_seed(dist.get_rank()) and None)
    last = [each for each in model.modules() if isinstance(each, nn.Linear)][-1]
    parallelize_module(last, mesh, ColwiseParallel(output_layouts=Replicate()))


def _in_the_third_step(model, action):
    calls = []

    def count(*_):
        calls.append(None)
        if dist.get_rank() == 1 and len(calls) == 3:
            action()

    model.register_forward_pre_hook(count)
    return DistributedDataParallel(model)


def is_killed(model, mesh):
    return _in_the_third_step(model, lambda: os.kill(os.getpid(), signal.SIGKILL))


def raises(model, mesh):
    return _in_the_third_step(model, lambda: 1 / 0)


def hangs(model, mesh):
    return _in_the_third_step(model, lambda: time.sleep(600))


def is_stopped(model, mesh):
    return _in_the_third_step(model, lambda: os.kill(os.getpid(), signal.SIGSTOP))


def drifts_late(model, mesh):
    """Only in a step that no comparison with the reference sees."""
    calls = []

    def count(*_):
        calls.append(None)
        if dist.get_rank() == 1 and len(calls) == 20:
            next(model.parameters()).data.mul_(1.05)

    model.register_forward_pre_hook(count)
    return DistributedDataParallel(model)
