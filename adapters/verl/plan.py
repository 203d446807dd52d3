"""The plan of a launch: veRL's keys that change, and what the plugin does to the loss, the memory and the disk."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from tim_adapters.verl import compat
from tim_adapters.verl.engines.known import sync_unsupported_reason
from tim_adapters.verl.settings import SWITCHES, Launch, conflicts, line
from tim_adapters.verl.settings.alignment import REPLACED
from tim_plugin.errors import describe
from tim_plugin.hf.routers import route_layout

_OURS = ("tim.", "tim_plugin_version")
_UNSET = "unset"
_SEQUENCE_SPLITS = (
    "ulysses_sequence_parallel_size",
    "fsdp_config.ulysses_sequence_parallel_size",
    "megatron.context_parallel_size",
)


def flat_settings(config: DictConfig) -> dict[str, Any]:
    """Returns the settings as they were written, by dotted key. Most of veRL's interpolations follow a few of them."""
    return dict(_leaves("", OmegaConf.to_container(config, resolve=False)))


def _leaves(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield prefix.removesuffix("."), value
        return
    for key, child in value.items():
        yield from _leaves(f"{prefix}{key}.", child)


def plan(launch: Launch, before: Mapping[str, Any]) -> list[str]:
    """`before` has the `flat_settings` of the launch as it was given."""
    sections = {
        "feature": _features(launch),
        "sets": _changed_keys(before, flat_settings(launch.config)),
        "loss": _loss(launch),
        "memory": _memory(launch),
        "writes": _files(launch),
    }
    return [line(name, text) for name, texts in sections.items() for text in texts]


def changes(config: DictConfig, before: Mapping[str, Any]) -> list[str]:
    """Returns the part of the plan that needs no model."""
    return [line("sets", text) for text in _changed_keys(before, flat_settings(config))]


def _features(launch: Launch) -> Iterator[str]:
    tim = launch.tim
    switches = ("token_passthrough", *SWITCHES, "fp16", "exact", "bypass", "agent", "repair")
    yield f"on: {', '.join(switch for switch in switches if getattr(tim, switch)) or 'none'}"
    yield f"off: {', '.join(switch for switch in switches if not getattr(tim, switch)) or 'none'}"
    reason = sync_unsupported_reason(launch) if tim.guard != "none" else None
    yield f"guard: {tim.guard}" + (f"; weight syncs are NOT checked, since {reason}" if reason else "")


def _changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for key, value in after.items():
        if not key.startswith(_OURS) and before.get(key, _UNSET) != value:
            yield f"{key}: {before.get(key, _UNSET)} -> {value}"


def _loss(launch: Launch) -> Iterator[str]:
    tim = launch.tim
    yield f"the policy loss is {conflicts.loss_mode(launch.config)}"
    corrections = [*tim.active_corrections(needs_policy=False), *tim.active_corrections(needs_policy=True)]
    for method, options in corrections:
        settings = ", ".join(f"{option}={value}" for option, value in options.items())
        yield f"each token's term is multiplied by a weight from {method.name}({settings})"
    if not corrections:
        yield "no token is reweighted by the plugin"
    if tim.bypass:
        yield "the rollout's log-probs take the place of the recomputed ones"
    if tim.exact:
        yield "the recompute is skipped for a batch that the current weights sampled"
    if changing := [switch for switch in SWITCHES if getattr(tim, switch)]:
        yield f"the trainer's log-probs, and so the gradient, change with {', '.join(changing)}"


def _memory(launch: Launch) -> Iterator[str]:
    """The figures are for the largest micro-batch of the update, on one GPU."""
    tim = launch.tim
    if not (tim.fp32_lm_head or tim.routing_replay):
        yield "no change to the logits, and no routes"
        return
    try:
        model = compat.model_skeleton(launch.config)
    except Exception as error:  # a model's own code may need what only the workers have
        yield f"unknown, since the model's config cannot be read here: {describe(error)}"
        return
    tokens = _micro_batch_tokens(launch)
    if tim.fp32_lm_head:
        yield _head_memory(launch, tokens, model.config.get_text_config().vocab_size)
    if tim.routing_replay:
        layout = route_layout(model)
        per_token = len(layout.moe_layers) * layout.top_k * layout.dtype.itemsize
        yield f"routing_replay adds {per_token} bytes a token to each batch: {_size(tokens * per_token)} a micro-batch"


def spared_logit_bytes(launch: Launch, vocabulary: int) -> int:
    """Returns one copy of an update's logits, on one GPU, if the float32 head does without them and veRL does not."""
    if _asked_for_fused_kernel(launch) or _builds_logits(launch):
        return 0
    logits = _micro_batch_tokens(launch) * vocabulary
    if launch.get("actor.strategy") == "megatron":  # which widens its logits, and splits them by the vocabulary
        return 4 * logits // launch.get("actor.megatron.tensor_model_parallel_size")
    return 2 * logits


def _asked_for_fused_kernel(launch: Launch) -> bool:
    """On FSDP, the float32 head has taken its place by now."""
    return bool(launch.get("model.use_fused_kernels") or launch.get(f"{REPLACED}.use_fused_kernels"))


def _builds_logits(launch: Launch) -> bool:
    reads_logits = launch.get("actor.calculate_sum_pi_squared") or launch.distills or launch.tim.exact
    return bool(reads_logits or "lm_head" in str(launch.get("model.target_modules")) or launch.get("model.mtp.enable"))


def _head_memory(launch: Launch, tokens: int, vocabulary: int) -> str:
    if spared := spared_logit_bytes(launch, vocabulary):
        logits = f"the logits of up to {tokens:,} tokens x {vocabulary:,}"
        return f"fp32_lm_head saves {logits}: {_size(spared)} for each copy, and veRL holds more than one"
    if _asked_for_fused_kernel(launch) and not _builds_logits(launch):
        return "fp32_lm_head: about the same as veRL's fused kernel, which builds no whole logits either"
    is_megatron = launch.get("actor.strategy") == "megatron"
    if is_megatron:
        added = "nothing, as Megatron widens them anyway"
    else:
        added = _size(2 * tokens * vocabulary)
    return f"fp32_lm_head may build whole float32 logits here, which adds {added}"


def _micro_batch_tokens(launch: Launch) -> int:
    if launch.get("actor.use_dynamic_bsz"):
        return launch.get("actor.ppo_max_token_len_per_gpu")
    data = launch.config.data
    rows = launch.get("actor.ppo_micro_batch_size_per_gpu") or 1
    sequence_ranks = max(launch.get(f"actor.{key}") or 1 for key in _SEQUENCE_SPLITS)
    return rows * (data.max_prompt_length + data.max_response_length) // sequence_ranks


def _files(launch: Launch) -> Iterator[str]:
    tim = launch.tim
    folder = Path(launch.config.trainer.default_local_dir).absolute()
    yield "metrics under tim/, to veRL's loggers"
    yield f"the run's record, to {folder / 'tim'}"
    if tim.guard != "none":
        yield f"the batches of any incident, to {folder / 'anomalies'}"
    if tim.capture.dir:
        yield f"captures, to {tim.capture.dir}"
    if budget := tim.capture.total_bytes:
        yield f"at most {_size(budget)} of batches in all"


def _size(size: float) -> str:
    if size >= 1e8:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.1f} MB"
