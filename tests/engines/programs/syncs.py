"""Puts an engine's class of each family through healthy and faulty syncs, and saves both sides' fingerprints."""

import importlib
import pickle
import sys
from pathlib import Path

import torch

from tests.engines import families
from tests.engines.families import in_fp8, last, moved
from tim_plugin import SyncCheck, fingerprint, record_start
from tim_plugin.guard.weights.refresh import refresh_copies
from tim_plugin.hf.quantization import FORMATS, Scheme

Rank = importlib.import_module(f"tests.engines.programs.{sys.argv[1]}_ranks").Rank
FP8 = Scheme(FORMATS["fp8_block"], keeps_codes=True)


def sync(ranks, sent, *arriving, scheme=None):
    """`arriving` is what each rank's loader gets, or all of them, if that is not what was sent."""
    for rank, weights in zip(ranks, (arriving or (sent,)) * len(ranks), strict=False):
        rank.load([(name, values.clone()) for name, values in weights.items()])
    return read(ranks, sent, scheme)


def read(ranks, sent, scheme=None):
    return fingerprint(sent, [torch.bfloat16], scheme), [fingerprint(rank.model, ()) for rank in ranks]


def without(weights, name):
    return {other: values for other, values in weights.items() if other != name}


def plain_syncs(folder, first, size):
    """Each story is a list of syncs. A fault is in the last of them, which is also the first that its check sees."""
    ranks, weights = [Rank(folder, rank, size) for rank in range(size)], moved(first)
    # Before the start is recorded, so that no constant table counts as verified.
    stories = {"everywhere": [sync(ranks, weights, moved(weights, 0.1))]}
    for rank in ranks:
        record_start(rank.model, graphs=True)
    stories["healthy"] = [sync(ranks, first), sync(ranks, weights)]
    out, norm = last(weights, r"\.o_proj\.weight"), last(weights, r"layers.*\.(input_layernorm|norm)\.weight")
    embedding, others = last(weights, "embed"), [weights] * (size - 1)

    weights[out][0, -1] = 2.0
    flipped = weights[out].clone()
    flipped[0, -1] = -2.0
    stories["sign"] = [sync(ranks, weights, weights | {out: flipped})]
    stories["unsent"] = [sync(ranks, without(weights, out))]
    sync(ranks, first)
    stories["norm"] = [sync(ranks, weights, *others, without(weights, norm))]
    if "lm_head.weight" in weights:
        stories["head"] = [sync(ranks, weights, weights | {"lm_head.weight": weights[embedding]})]
    if biases := {name: values.bfloat16().float() for name, values in weights.items() if "correction_bias" in name}:
        stories["bias"] = [sync(ranks, weights, weights | biases)]
    if size > 1:
        sent, held = stories["healthy"][-1]
        stories["shard"] = [(sent, [held[0]] * size)]
    return stories | engine_faults(ranks, first)


def engine_faults(ranks, first):
    """What an engine does to itself."""
    stories = {}
    sync(ranks, first)
    model = ranks[-1].model
    tables = [values for name, values in model.named_buffers() if "cos_sin_cache" in name]
    if tables:
        saved = tables[0].clone()
        tables[0].zero_()
        stories["rotary"] = [read(ranks, first)]
        tables[0].copy_(saved)

    weight = model.get_parameter(last(dict(model.named_parameters()), r"\.o_proj\.weight"))
    captured = weight.data
    weight.data = captured.clone()
    stories["address"] = [read(ranks, first)]
    weight.data = captured

    sync(ranks, moved(first, 0.1))
    for rank in ranks:
        rank.warm_up()
    last_sent = moved(first, 0.01)
    stories["warmed up"] = [sync(ranks, first), sync(ranks, last_sent)]
    check = SyncCheck()
    faults = [check(*story) for story in stories["warmed up"]][-1].faults
    for rank in ranks:
        refresh_copies(rank.model, {fault.name: fault.sources for fault in faults if fault.is_joined})
    stories["refreshed"] = [*stories["warmed up"], read(ranks, last_sent)]
    return stories


def kernel_syncs(folder, weights, size):
    ranks = [Rank(folder, rank, size) for rank in range(size)]
    for rank in ranks:
        rank.load_for_cutlass([(name, values.clone()) for name, values in weights.items()])
    stories = {"cutlass": [read(ranks, weights)]}
    if hasattr(Rank, "with_triton_kernel"):
        stories["transposed"] = [sync([Rank.with_triton_kernel(folder, rank, size) for rank in range(size)], weights)]
    return stories


def fp8_syncs(folder, first, size):
    """veRL quantises on the engine's side, unless the trainer sends an FP8 checkpoint."""
    folder, second = families.declare_fp8(folder), moved(first)
    old, new = in_fp8(first), in_fp8(second)
    frozen = {name: values for name, values in old.items() if "layers.1." in name and "_proj" in name}

    def afresh(*weights):  # vLLM's FP8 layers can be loaded only once
        return sync([Rank(folder, rank, size) for rank in range(size)], *weights)

    encoded = dict(first)
    for name in first:
        if f"{name}_scale_inv" in old:
            encoded[name], encoded[f"{name}_scale_inv"] = FP8.encode(first[name])
    ranks = [Rank(folder, rank, size) for rank in range(size)]
    known = sync(ranks, first, encoded, scheme=FP8)
    for name, scales in ranks[-1].model.named_parameters():
        if name.endswith("scale_inv"):
            scales.data.zero_()

    start = afresh(first, old)
    return {
        "known fp8": [known],
        "zero scales": [read(ranks, first)],
        "fp8": [start, afresh(second, new)],
        "frozen": [start, afresh(second, new | frozen)],
        "fp8 checkpoint": [afresh(old)],
    }


found = {}
for family in sys.argv[2:] or families.FAMILIES:
    for size in (1, 2):
        folder = Path(family)
        weights = families.write(family, folder)
        found[family, size] = plain_syncs(folder, weights, size)
        if family == "Qwen3-MoE":
            found[family, size] |= kernel_syncs(folder, weights, size)
        if family in families.QUANTISED:
            found[family, size] |= fp8_syncs(folder, weights, size)
Path("syncs.pickle").write_bytes(pickle.dumps(found))
