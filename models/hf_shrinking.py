"""A tiny config of the same architecture. Sizes are chosen by the names of the keys, never by the model's name."""

from __future__ import annotations

import copy
import re
from contextlib import suppress
from itertools import chain
from typing import Any, Callable, Collection

import torch
from torch import nn

WIDTH, HEADS, VOCABULARY = 64, 4, 320
HEAD = WIDTH // HEADS
FEWEST_LAYERS, MOST_LAYERS = 2, 8
MOST_PARAMETERS = 10**8  # above this, a size has a key that the patterns below do not know
# The largest value of each key. The first pattern that matches its whole name counts.
LARGEST = {
    r"(\w+_)?vocab(_size)?(_per_layer_input|_base)?": VOCABULARY,
    r"codebook_size": 256,
    r"(\w+_)?(kv|key_value|key|query)_(heads|groups)": HEADS // 2,
    r"(\w+_)?mamba_(n_|num_)?heads|n_mamba_heads": 2 * HEADS,
    r"(\w+_)?heads(_per_layer)?|n_head": HEADS,
    r"(\w+_)?qk_(no|ro)pe_head_dim|rotary_dim": HEAD // 2,
    r"(\w+_)?(head_?dim|head_size|d_head|dim_head|d_kv|kv_channels)|query_pre_attn_scalar": HEAD,
    r"(\w+_)?(rank|lowrank|state_size|d_state|size_per_layer_input)": HEAD,
    r"(\w+_)?(expert|moe)s?_\w*(intermediate|hidden)_size|shared_intermediate_size": WIDTH // 2,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|mlp_dim|d_ssm)|d_ff|dff|dim_ff|[dn]_inner|hidden_dim"
    r"|feed_forward_size": 2 * WIDTH,
    r"(\w+_)?(hidden_size(_global)?|embed(ding)?_(size|dim)|proj_dim|output_dim|in_dim)|d_model|n_embd"
    r"|emb_dim|dim|lru_width": WIDTH,
    r"(\w+_)?(experts_per_tok(en)?|moe_top_?k|moe_k|n_group|num_expert_group|n_groups|o_groups)": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"(\w+_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 8,
    r"(\w+_)?(sliding_window|window_size|sliding_window_size|attention_chunk_size)|local_attention|index_topk": 12,
    r"(mamba_)?chunk_size": 16,
    r"(\w+_)?max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": 512,
}
# If the two were equal they stay so, as in attention without groups.
PAIRS = {"num_key_value_heads": "num_attention_heads", "head_dim": "qk_rope_head_dim"}
# Some types have no default for these, and cannot be built without them.
IF_UNSET = {
    "head_dim": HEAD,
    "num_key_value_heads": HEADS,
    "num_experts_per_tok": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
}
SHARED_LAYERS = "num_kv_shared_layers"  # they use the keys and values of an earlier layer of the same kind
LAYER_COUNT = re.compile(r"(num|n)_(hidden_|(en|de)coder_|global_)?layers?|(en|de)coder_layers|depth|num_blocks")
LAYER_NUMBERS = re.compile("layer|idx|indexes")
TOKEN_ID = re.compile(r"\w+_token_(id|index)")
INITIAL_DEVIATION = ("initializer_range", "init_std")


def shrunken(config: Any, build: Callable[[Any], nn.Module], keep: Collection[str] = ()) -> Any:
    """`build` makes a model from a config. The keys in `keep` stay as they are."""
    keep = {config.attribute_map.get(key, key) for key in keep}
    values = config.to_dict()
    narrow = {**_narrowed(values), **{key: values[key] for key in keep if key in values}}

    def config_of(chosen: dict[str, Any]) -> Any:
        return type(config).from_dict(copy.deepcopy(chosen))

    def without_weights(chosen: dict[str, Any]) -> nn.Module:
        with torch.device("meta"):
            return build(config_of(chosen))

    layers = _layer_kinds(whole := without_weights(narrow))
    if not keep and (size := sum(each.numel() for each in whole.parameters())) > MOST_PARAMETERS:
        raise ValueError(f"with all its layers it still has {size / 1e6:.0f} million parameters")
    first_ones, one_of_each = (_shortened(narrow, layers, keep, skipping=each) for each in (False, True))
    # To skip layers loses a kind, or breaks the model, if its code decides the kind by a layer's number.
    with suppress(Exception):
        if one_of_each != first_ones and set(chain(*_layer_kinds(without_weights(one_of_each)))) == set(chain(*layers)):
            return config_of(one_of_each)
    return config_of(first_ones)


def _narrowed(values: dict[str, Any]) -> dict[str, Any]:
    narrow = {
        key: _narrowed(value) if isinstance(value, dict) else _capped(key, value) for key, value in values.items()
    }
    narrow.update({key: narrow[other] for key, other in PAIRS.items() if values.get(key) == values.get(other, 0)})
    narrow.update({key: size for key, size in IF_UNSET.items() if values.get(key, 0) is None})
    for key in INITIAL_DEVIATION:  # at the usual 0.02, attention in so narrow a model would be almost uniform
        if isinstance(values.get(key), float) and values[key] < WIDTH**-0.5:
            narrow[key] = WIDTH**-0.5
    return narrow


def _capped(key: Any, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_capped(key, each) for each in value]
    if type(value) is not int or not isinstance(key, str):
        return value
    if TOKEN_ID.fullmatch(key):  # above the bytes, and mostly still different from each other
        return value if value < VOCABULARY else 257 + value % (VOCABULARY - 257)
    return min([value, *[largest for pattern, largest in LARGEST.items() if re.fullmatch(pattern, key)][:1]])


def _layer_kinds(model: nn.Module) -> list[list[str]]:
    """For each list of layers, what each of its layers is made of."""

    def described(part: nn.Module) -> tuple[Any, ...]:
        switches = {name: x for name, x in vars(part).items() if x is None or isinstance(x, (bool, str))}
        return type(part).__name__, switches

    lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
    return [[repr([described(part) for part in layer.modules()]) for layer in layers] for layers in lists]


def _shortened(
    values: dict[str, Any], layers: list[list[str]], keep: Collection[str], *, skipping: bool
) -> dict[str, Any]:
    """Keeps the first layer of each kind and, unless it is `skipping`, those between them."""
    short = {
        key: _shortened(x, layers, (), skipping=skipping) if isinstance(x, dict) else x for key, x in values.items()
    }
    for key, count in values.items():
        if key in keep or type(count) is not int or count <= FEWEST_LAYERS or not LAYER_COUNT.fullmatch(str(key)):
            continue
        # A list that merely numbers the layers has as many kinds as there are layers.
        lists = [list(map(repr, x)) for x in (*layers, *values.values()) if isinstance(x, list) and len(x) == count]
        kinds = list(zip(*(each for each in lists if len(set(each)) <= MOST_LAYERS)))[:MOST_LAYERS]
        kept = sorted({kinds.index(kind) for kind in kinds})
        if values.get(SHARED_LAYERS):
            short[SHARED_LAYERS] = kept[-1] + 1
            kept = list(range(2 * kept[-1] + 2))
        elif not skipping or len(kept) < FEWEST_LAYERS:
            kept = list(range(max([FEWEST_LAYERS - 1, *kept]) + 1))
        short.update({name: _of_layers(name, short[name], count, kept) for name in values})
        short[key] = len(kept)
    return short


def _of_layers(name: Any, value: Any, count: int, kept: list[int]) -> Any:
    """The value for the kept layers, if it has an entry for each of the `count` layers or names some by number."""
    if isinstance(value, list) and len(value) == count and value != list(range(count)):
        return [value[number] for number in kept]
    if isinstance(value, (list, dict)) and LAYER_NUMBERS.search(str(name)) and all(str(x).isdigit() for x in value):
        renumbered = {old: kept.index(int(old)) for old in value if int(old) in kept}
        if isinstance(value, list):
            return list(renumbered.values())
        return {type(old)(new): value[old] for old, new in renumbered.items()}
    return value
