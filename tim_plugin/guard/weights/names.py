"""Which of the tensors that were sent each of an engine's tensors is made of, going by their names."""

import functools
import re
from collections import defaultdict
from typing import NamedTuple

from tim_plugin.hf.structure import plain_name

ADAPTER = "adapter."
ROTARY = re.compile(r"inv_freq|cos_sin\w*_cache|(cos|sin)_cache|freqs_cis")
# What a trainer may well leave out, and a run may never use.
TOWER = re.compile(r"visual|vision|audio|multi_?modal|mtp|draft")
# Tables that follow from the config alone.
_CONSTANT = re.compile(rf"{ROTARY.pattern}|alibi|slope|hadamard|embed_scale|normalizer|mup_vector")
_SCALE = re.compile(r"(weight|_proj|w13|w2)_scale(_inv)?$|\.scales$")
# What one side wraps around a model or a layer's attention, and the other does not, or under another name.
_WRAPPERS = {
    *("model", "language_model", "text_model", "vision_model", "base_model", "backbone", "transformer", "module"),
    *("base_layer", "default", "routed_experts", "self_attn", "attn"),
}
_SPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in (
        (r"\.(qweight|weight_packed)$", ".weight"),
        (r"^embeddings?\.weight$", "embed_tokens.weight"),
        (r"\bblock_sparse_moe\.input_linear\b", "mlp.experts.w13"),
        (r"\bblock_sparse_moe\.output_linear\b", "mlp.experts.w2"),
        (r"\bblock_sparse_moe\b", "mlp"),
        (r"\b(w13|w2|gate_up_proj|down_proj)_(?:weight_(?=bias))?(weight|bias)", r"\1.\2"),
        (r"(\bexperts\.\w+_proj)$", r"\1.weight"),
        *((rf"\b{short}\b", f"{name}_proj") for short, name in (("w1", "gate"), ("w2", "down"), ("w3", "up"))),
        (r"\bw13\b", "gate_up_proj"),
        (r"(.*)\.lora_([AB])\b(.*)", rf"{ADAPTER}\2.\1\3"),
    )
]
# What an engine computes from a tensor as it loads it, and that tensor, from the module or one above it.
_COMPUTED = {
    "gemma_weight": "weight",
    "A": "A_log",
    "conv_weights": "conv1d.weight",
    **dict.fromkeys(("w_kc", "w_vc", "W_UK_T", "W_UV"), "kv_b_proj.weight"),
}
_FILLERS = re.compile(r"^(in_proj_|fused_)|_proj.*|_a(?=_)|_")


class Source(NamedTuple):
    """Each option is the names of some sent tensors, in the order in which the engine would fuse them."""

    options: list[tuple[str, ...]]
    # Whether the names leave no doubt. Otherwise only equal values can confirm an option.
    is_sure: bool


@functools.lru_cache(1 << 16)
def plain(name: str) -> str:
    """Returns the name as both sides would spell it."""
    name = ".".join(part for part in plain_name(name).split(".") if part not in _WRAPPERS)
    for pattern, spelling in _SPELLINGS:
        name = pattern.sub(spelling, name)
    return name


def is_constant(name: str) -> bool:
    return bool(_CONSTANT.search(name.rpartition(".")[2]))


def is_scale(name: str) -> bool:
    """Returns whether it holds the scales of a quantised weight."""
    return bool(_SCALE.search(name))


def scaled_weights(scale: str) -> list[str]:
    """Returns the names that the weight of `scale` may have."""
    if scale.endswith(".scales"):
        return [scale.removesuffix("scales") + "qweight"]
    stem = scale.rpartition("_scale")[0]
    return [stem, f"{stem}_packed", f"{stem}_weight"]


def is_adapter(name: str) -> bool:
    return plain(name).startswith(ADAPTER)


def across_layers(name: str) -> str:
    """Returns one name for the same tensor of every layer."""
    return re.sub(r"\.\d+\.", ".*.", name)


@functools.lru_cache(4)
def match(sent: tuple[str, ...], held: tuple[str, ...]) -> dict[str, Source]:
    """Returns a match for each of `held` that has a counterpart."""
    by_plain = defaultdict(list)
    for name in sent:
        by_plain[plain(name)].append(name)
    sources = {}
    for name in held:
        if same := [name] if name in by_plain.get(plain(name), ()) else by_plain.get(plain(name)):
            sources[name] = Source([(origin,) for origin in same], True)

    # The rest meet in the nearest module that both sides have, as q, k and v do with a fused projection.
    used = {name for source in sources.values() for [name] in source.options}
    shared = _modules(sent) & _modules(held)
    meetings: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((sent, held)):
        for name in names:
            if name not in (used, sources)[side]:
                meetings[_meeting(plain(name), shared)][side].append(name)
    for parts, wholes in meetings.values():
        sources |= _fused(parts, wholes)

    for name in held:
        origin = _COMPUTED.get(name.rpartition(".")[2])
        origins = [f"{path}.{origin}" for path in _above(plain(name))] if origin else []
        if plain(name) == "lm_head.weight":  # a tied head, which is sent only as the embedding
            origins = ["embed_tokens.weight", "wte.weight"]
        if name not in sources and (found := [part for path in origins for part in by_plain.get(path, ())]):
            sources[name] = Source([(part,) for part in found], False)
    return sources


def _modules(names: tuple[str, ...]) -> set[str]:
    return {path for name in names for path in _above(plain(name))}


def _above(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) - 1, -1, -1)]


def _meeting(name: str, shared: set[str]) -> tuple[object, ...]:
    path = next((path for path in _above(name) if path in shared), "")
    if name.startswith(ADAPTER):  # an engine numbers the parts of a fused projection
        return (path,)
    return path, re.sub(r"[^.]*[^\d.][^.]*\.?", "", name), name.rpartition(".")[2]


def _fused(parts: list[str], wholes: list[str]) -> dict[str, Source]:
    """A fused projection spells its parts: qkv_proj, gate_up_proj, in_proj_ba."""
    sources = {}
    left = list(parts)
    for whole in wholes:
        path, stem = _stem(whole)
        found = sorted((part for part in left if _stem(part)[1] in stem), key=lambda part: stem.index(_stem(part)[1]))
        if stem and "".join(_stem(part)[1] for part in found) == stem:
            is_sure = all(_stem(part)[0] == path for part in found)
            if (place := whole.rpartition(".")[2]).isdigit() and int(place) < len(found):  # one part of an adapter
                sources[whole] = Source([(found[int(place)],)], is_sure)
            else:
                sources[whole] = Source([tuple(found)], is_sure)
                left = [part for part in left if part not in found]
    guesses = Source(list(dict.fromkeys([tuple(left), *((part,) for part in left)])), False)
    return {whole: guesses for whole in wholes if left} | sources


def _stem(name: str) -> tuple[str, str]:
    path, _, module = plain(name).rpartition(".")[0].rpartition(".")
    return path, _FILLERS.sub("", module)
