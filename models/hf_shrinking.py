"""A tiny config of the same architecture. Sizes are chosen by the names of the keys, never by the model's name."""

from __future__ import annotations

import re
from typing import Any, Callable, Collection

import torch
from torch import nn

WIDTH, HEADS, VOCABULARY = 64, 4, 320
HEAD = WIDTH // HEADS
FEWEST_LAYERS, MOST_LAYERS = 2, 8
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
TOKEN_ID = re.compile(r"\w+_token_(id|index)")
INITIAL_DEVIATION = ("initializer_range", "init_std")


def shrunken(config: Any, build: Callable[[Any], nn.Module], keep: Collection[str] = ()) -> Any:
    """`build` makes a model from a config. The keys in `keep` stay as they are."""
    keep = {config.attribute_map.get(key, key) for key in keep}
    values = config.to_dict()
    narrow = {**_narrowed(values), **{key: values[key] for key in keep if key in values}}
    with torch.device("meta"):
        kinds = _layer_kinds(build(type(config).from_dict(_shortened(narrow, {}, keep))))
    return type(config).from_dict(_shortened(narrow, kinds, keep))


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


def _layer_kinds(model: nn.Module) -> dict[int, list[Any]]:
    """For each length of a list of layers, what the layers at each place are made of."""
    kinds: dict[int, list[Any]] = {}
    for layers in model.modules():
        if isinstance(layers, nn.ModuleList):
            found = [[type(part).__name__ for part in layer.modules()] for layer in layers]
            kinds[len(layers)] = list(zip(kinds.get(len(layers), found), found))
    return kinds


def _shortened(values: dict[str, Any], kinds: dict[int, list[Any]], keep: Collection[str] = ()) -> dict[str, Any]:
    """Keeps the first layers, as many as it takes to have each kind of layer. Without `kinds` it keeps all."""
    short = {key: _shortened(value, kinds) if isinstance(value, dict) else value for key, value in values.items()}
    for key, count in values.items():
        if (
            not (kinds and type(count) is int and count > FEWEST_LAYERS and LAYER_COUNT.fullmatch(str(key)))
            or key in keep
        ):
            continue
        by_layer = {name: value for name, value in values.items() if isinstance(value, list) and len(value) == count}
        features = [
            repr(each) for each in zip(kinds.get(count, [None] * count), *filter(_has_few_kinds, by_layer.values()))
        ]
        firsts = [features.index(each) + 1 for each in features]
        length = max([FEWEST_LAYERS, *(first for first in firsts if first <= MOST_LAYERS)])
        if values.get(SHARED_LAYERS):
            short[SHARED_LAYERS], length = length, 2 * length
        short[key] = length
        for name, value in values.items():
            if name in by_layer:
                short[name] = value[:length]
            elif (
                isinstance(value, list) and re.search("layer|idx|indexes", name) and all(type(x) is int for x in value)
            ):
                short[name] = [number for number in value if number < length]
            elif isinstance(value, dict) and "layer" in name and all(str(number).isdigit() for number in value):
                short[name] = {number: each for number, each in short[name].items() if int(number) < length}
    return short


def _has_few_kinds(values: list[Any]) -> bool:
    """A list that merely numbers the layers has as many as there are layers."""
    return len(set(map(repr, values))) <= MOST_LAYERS
