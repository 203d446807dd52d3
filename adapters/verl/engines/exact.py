"""What vLLM and SGLang share in exact mode: the model's options, and the self-test on their servers."""

from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from ray.actor import ActorHandle
from torch import Tensor

from tim_adapters.verl import workers
from tim_adapters.verl.engines import requests
from tim_adapters.verl.engines.live import AskServer
from tim_adapters.verl.settings import ROOT, Launch
from tim_plugin import TimError
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.doctor.live.in_engine import read_answers
from tim_plugin.engine.selftest import NEW_TOKENS, TracedRollout
from tim_plugin.exact.deltanet import is_hybrid
from tim_plugin.exact.scores import LogitMask
from tim_plugin.serve import witness
from tim_plugin.serve.options import ServeOptions
from tim_plugin.serve.skeleton import stock_config

BUILT_IN_INSTEAD = f"Turn that off, or set {ROOT}.rollout.name=tim"


def plain(value: Any) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True)
    return value


def adapter_of(launch: Launch) -> dict[str, Any] | str | None:
    """Returns it as veRL's FSDP backend builds it."""
    if not launch.has_adapter:
        return None
    if path := launch.get("model.lora_adapter_path"):
        return path
    targets = {
        key: plain(launch.get(f"model.{key}")) for key in ("target_modules", "target_parameters", "exclude_modules")
    }
    return {"r": launch.get("model.lora_rank"), "lora_alpha": launch.get("model.lora_alpha"), **targets}


def serve_options(launch: Launch, folded_temperature: float) -> ServeOptions:
    overrides = dict(plain(launch.get("model.override_config")) or {})
    overrides.pop("attn_implementation", None)
    return ServeOptions(
        overrides=overrides.get("model_config", overrides),
        fp32_lm_head=launch.tim.fp32_lm_head,
        temperature=folded_temperature,
        keeps_sets=launch.tim.sampling_replay == "kept_set",
        expert_parallel=launch.get("rollout.expert_parallel_size") > 1,
        adapter=adapter_of(launch),
    )


def serves_hybrid(launch: Launch) -> bool:
    """Returns False where the model's config cannot be read yet. The engine then checks its own settings."""
    try:
        return is_hybrid(stock_config(launch.get("model.path"), {}))
    except (TimError, OSError, ValueError):
        return False


def logit_mask(engine: str, model_config: Any) -> LogitMask | None:
    """veRL has vLLM sample no id that the tokenizer lacks, and no placeholder of an image."""
    from verl.workers.rollout import utils

    if engine != "vllm":
        return None
    placeholders = getattr(utils, "get_vision_placeholder_token_ids", lambda _: ())  # from veRL 0.9
    return LogitMask(len(model_config.tokenizer), placeholders(model_config.processor))


def refuse_conflicts(launch: Launch, options: str, harmless: Mapping[str, tuple[object, ...]]) -> None:
    """`harmless` has, for some of the engine's `options`, the values with which exact mode works."""
    name = launch.get("rollout.name")
    for key in ("data_parallel_size", "pipeline_model_parallel_size"):
        if (launch.get(f"rollout.{key}") or 1) > 1:
            fix = f"Set {ROOT}.rollout.{key}=1 and split the model by tensor_model_parallel_size"
            launch.refuse(("exact",), f"rollout.{key}={launch.get(f'rollout.{key}')} in {name}", fix)
    if launch.get("rollout.disaggregation.enabled"):
        launch.refuse(("exact",), "prefill-decode disaggregation", "Turn that off")
    if launch.tim.routing_replay or launch.get("rollout.enable_rollout_routing_replay"):
        launch.refuse(("exact",), f"a record of routes in {name}, which equality does not need", BUILT_IN_INSTEAD)
    refuse_options(launch, options, harmless)


def refuse_options(launch: Launch, options: str, harmless: Mapping[str, tuple[object, ...]]) -> None:
    for key, values in harmless.items():
        if (value := launch.get(f"{options}.{key}")) not in (None, *values):
            launch.refuse(("exact",), f"{options}.{key}={value}", "Remove that override")


def sample_evidence(
    server: ActorHandle,
    ask: AskServer,
    abort: requests.Abort,
    prompts: list[list[int]],
    temperature: float,
    buffers: Mapping[str, Tensor],
) -> TracedRollout:
    """The longest prompt goes first and alone, so that the batch of all that follows finds a cached prefix."""

    def ask_ranks(request: str) -> list[Any]:
        [replies] = workers.call_each([server], workers.in_server_loop, ask, request)
        return read_answers(replies)

    params = {"temperature": temperature, "max_tokens": NEW_TOKENS, "logprobs": True, "ignore_eos": True}
    params |= {"top_p": 1.0, "top_k": -1}
    trajectories = []
    ask_ranks(witness.begin_request(buffers))
    try:
        for batch in ([max(prompts, key=len)], prompts):
            outputs = requests.generate_all([(server, ids) for ids in batch], abort, params, workers.START_SECONDS)
            trajectories += [_trajectory(ids, output) for ids, output in zip(batch, outputs, strict=True)]
    finally:
        ranks = ask_ranks(witness.END)
    trace = witness.trace_of(ranks, [trajectory.token_ids for trajectory in trajectories])
    return TracedRollout(trajectories, trace, temperature)


def _trajectory(prompt: list[int], output: Any) -> Trajectory:
    if not output.token_ids:
        raise TimError("exact mode's self-test could not run: the engine aborted its request")
    sampled = list(output.token_ids)
    mask = [0] * len(prompt) + [1] * len(sampled)
    return Trajectory(prompt + sampled, mask, [0.0] * len(prompt) + list(output.log_probs))
