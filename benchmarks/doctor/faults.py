"""The faults, each at several strengths, and the ways in which a healthy run varies."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation import RepetitionPenaltyLogitsProcessor

from benchmarks.doctor.models import UPDATES, Checkpoints
from benchmarks.doctor.system import System
from tim_plugin.hf.types import Model


@dataclass(frozen=True)
class Fault:
    """`settings` are attributes of a `System`, such as "engine.version". Lists and dicts are added to."""

    cause: str
    side: str
    name: str
    settings: dict[str, Any]
    needs: str = ""

    def fits(self, checkpoints: Checkpoints) -> bool:
        return {"": True, "moe": checkpoints.is_moe, "rope": checkpoints.has_rope, "wpe": not checkpoints.has_rope}[
            self.needs
        ]

    def inject(self, system: System) -> None:
        for key, value in self.settings.items():
            side, _, name = key.rpartition(".")
            owner = getattr(system, side) if side else system
            if isinstance(value, list):
                value = getattr(owner, name) + value
            elif isinstance(value, dict):
                value = getattr(owner, name) | value
            setattr(owner, name, value)


def _matrices(model: Model) -> list[tuple[str, Tensor]]:
    """Those of the decoder layers, with the input last. Routers are left out."""
    named = [(name, weight.data) for name, weight in model.named_parameters() if weight.dim() > 1]
    named = [(name, weight) for name, weight in named if any(map(str.isdigit, name)) and "gate.weight" not in name]
    return [(name, weight.T if model.config.model_type == "gpt2" else weight) for name, weight in named]


def _quantize(bits: int, model: Model) -> None:
    """8 bits are fp8 with one scale for each matrix, and fewer are integers with one for each output."""
    for _, weight in _matrices(model):
        if bits == 8:
            scale = weight.abs().amax((-2, -1), keepdim=True) / 448
            weight.copy_((weight / scale).to(torch.float8_e4m3fn).float() * scale)
        else:
            scale = weight.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
            weight.copy_((weight / scale).round() * scale)


def _corrupt(strength: float, model: Model) -> None:
    for name, weight in _matrices(model):
        if ".1." in name:
            weight += strength * weight.std() * torch.randn(weight.shape)


def _swap_shards(model: Model) -> None:
    weight = _matrices(model)[-1][1]
    weight.copy_(weight.roll(weight.shape[-1] // 2, -1))


def _permute_experts(model: Model) -> None:
    for weight in model.model.layers[-1].mlp.experts.parameters():
        weight.copy_(weight.roll(1, 0))


def _jitter_routers(strength: float, model: Model) -> None:
    """The router picks by noisy scores, and weighs its picks by the true ones."""

    def route(router: Any, hidden: Tensor) -> tuple[Tensor, ...]:
        logits = torch.nn.functional.linear(hidden.flatten(0, -2), router.weight)
        picks = (logits.float() + strength * torch.randn(logits.shape)).topk(router.top_k).indices
        weights = logits.float().softmax(-1).gather(1, picks)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights.to(hidden.dtype), picks

    for layer in model.model.layers:
        layer.mlp.gate.forward = functools.partial(route, layer.mlp.gate)


def _rope(model: Model, **changes: object) -> None:
    model.config.rope_parameters = model.config.rope_parameters | changes
    model.base_model.rotary_emb = type(model.base_model.rotary_emb)(model.config)


def _overflow(model: Model) -> None:
    """One token's embedding overflows."""
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, output: output.masked_fill(ids[0][..., None] == ord("y"), torch.inf)
    )


def _ban(logits: Tensor, *_: object) -> Tensor:
    return logits.index_fill(-1, torch.tensor([ord(letter) for letter in "lmc"]), -torch.inf)


def repetition(penalty: float, logits: Tensor, ids: Tensor, _: int) -> Tensor:
    return RepetitionPenaltyLogitsProcessor(penalty)(ids.where(ids > 0, ids[:, -1:]), logits)


def _presence(most: int, penalty: float, logits: Tensor, ids: Tensor, width: int) -> Tensor:
    counts = torch.zeros_like(logits).scatter_add_(1, ids[:, width:], torch.ones(ids[:, width:].shape))
    return logits - penalty * counts.clamp(max=most)


def _faults() -> list[Fault]:
    faults: list[Fault] = []

    def add(cause: str, side: str, name: str, needs: str = "", **settings: Any) -> None:
        faults.append(
            Fault(cause, side, name, {key.replace("__", "."): value for key, value in settings.items()}, needs)
        )

    partial, routed = functools.partial, {"records_routes": True, "replays_routes": True}
    for side, shift in (("engine", 1), ("engine", -1), ("trainer", 1), ("trainer", -2)):
        add("token_shift", side, f"{side} {shift:+d}", **{f"{side}__shift": shift})  # type: ignore[arg-type]
    add("retokenized", "engine", "answer encoded again", reencodes=True, turns=1)
    add("retokenized", "engine", "second start token", adds_start=True)
    add("retokenized", "engine", "separator lost between turns", adds_separator=True, turns=2)
    for missing in (3, 12):
        add("filler_log_probs", "engine", f"last {missing} padded", returns_log_probs=-missing)
    add("non_finite", "trainer", "overflow", trainer__edits=[_overflow])
    add("non_finite", "trainer", "banned tokens", trainer__processors=[_ban])
    for value in (0.6, 0.9, 1.3):
        add("temperature", "engine", f"reported before {value}", configured={"temperature": value}, reports_raw=True)
    add("temperature", "trainer", "trainer ignores 0.8", configured={"temperature": 0.8}, trainer__temperature=1.0)
    add("temperature", "engine", "engine uses 0.87", configured={"temperature": 1.0}, engine__temperature=0.87)
    for cut in ({"top_p": 0.95}, {"top_p": 0.8, "top_k": 20}, {"top_k": 5}):
        add("truncated_sampling", "engine", f"configured {cut}", configured=cut, truncation=cut)
    for cut in ({"top_p": 0.87}, {"top_k": 7}):
        add("truncated_sampling", "engine", f"unasked {cut}", truncation=cut)
    for value in (1.05, 1.3):
        add("logits_processor", "engine", f"repetition {value}", engine__processors=[partial(repetition, value)])
    add("logits_processor", "engine", "presence 1.0", engine__processors=[partial(_presence, 1, 1.0)])
    add("logits_processor", "engine", "frequency 0.4", engine__processors=[partial(_presence, 999, 0.4)])
    for lag in (1, UPDATES):
        add("stale_weights", "engine", f"{lag} behind", engine__version=UPDATES - lag)
    add("stale_weights", "engine", "one replica of two", replica_version=UPDATES - 2)
    for value in (0.3, 0.8):
        add("wrong_weights", "engine", f"one layer off by {value}", engine__edits=[partial(_corrupt, value)])
    add("wrong_weights", "engine", "shards swapped", engine__edits=[_swap_shards])
    add("wrong_weights", "engine", "experts permuted", "moe", engine__edits=[_permute_experts], records_routes=True)
    for hits in (0.5, 1.0):
        add("stale_prefix_cache", "engine", f"{hits:.0%} of rows", cache_version=0, cache_hits=hits)
    for named in (True, False):
        add("packing_leak", "trainer", f"packs {'' if named else 'un'}named", packs=True, leaks=True, names_packs=named)
    for theta in (1e3, 3e5):
        add("position_ids", "engine", f"rope_theta {theta:g}", "rope", engine__edits=[partial(_rope, rope_theta=theta)])
    stretch = partial(_rope, rope_type="linear", factor=2.0)
    add("position_ids", "trainer", "linear RoPE scaling", "rope", trainer__edits=[stretch])
    add("position_ids", "engine", "decode one ahead", decode_offset=1)
    add("position_ids", "trainer", "positions from 1", "wpe", first_position=1)
    for value in (0.3, 1.0):
        edits = [partial(_jitter_routers, value)]
        add(
            "routing",
            "trainer",
            f"router noise {value}",
            "moe",
            engine__edits=edits,
            **routed | {"replays_routes": False},
        )
    add("routing", "trainer", "routes one token late", "moe", route_shift=1, **routed)
    for bits in (8, 4):
        add("precision", "engine", f"{bits}-bit weights", engine__edits=[partial(_quantize, bits)])
    add("precision", "engine", "fp8 KV cache", cache_dtype=torch.float8_e4m3fn)
    return faults


FAULTS = _faults()
HEALTHY = (
    Fault("healthy", "", "bf16", {}),
    Fault("healthy", "", "float32", {"engine.dtype": torch.float32, "trainer.dtype": torch.float32}),
    Fault("healthy", "", "float16", {"engine.dtype": torch.float16, "trainer.dtype": torch.float16}),
    Fault("healthy", "", "bf16 softmax", {"softmax_dtype": torch.bfloat16}),
    Fault("healthy", "", "packed", {"packs": True}),
    Fault("healthy", "", "async, half lag", {"replica_version": UPDATES - 2, "declares_versions": True}),
    Fault("healthy", "", "async, all lag", {"engine.version": UPDATES - 3, "declares_versions": True}),
    Fault(
        "healthy",
        "",
        "sets replayed",
        {"configured": {"top_p": 0.9}, "truncation": {"top_p": 0.9}, "replays_sets": True},
    ),
)


def vary(system: System) -> None:
    """Settings that are no fault, drawn before any is injected."""
    rng = system.rng
    system.rows, system.tokens, system.turns = rng.choice([8, 16, 16]), rng.choice([24, 32, 48]), rng.choice([1, 1, 2])
    system.configured["temperature"] = rng.choice([1.0, 1.0, 0.7])
    system.trainer.dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float32])
    system.records_routes = system.replays_routes = system.checkpoints.is_moe and rng.random() < 0.5
