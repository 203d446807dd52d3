"""Starts veRL's rollout servers as a launch configures them, with no trainer, and saves what they answer."""

import asyncio
import contextlib
import os
import sys

import ray
import torch
from omegaconf import OmegaConf
from transformers import AutoTokenizer
from verl.utils.net_utils import get_free_port
from verl.workers.rollout.replica import RolloutMode

from tests.adapters.verl.configs import composed
from tim_adapters.verl import workers
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.engines.live import Access
from tim_adapters.verl.launch import launch as start_up
from tim_adapters.verl.launch import prepare
from tim_adapters.verl.settings import Launch
from tim_adapters.verl.trainer.head_check import heads_are_float32
from tim_plugin import TimError
from tim_plugin.doctor.live.sides import TraceRequest

HOST = "127.0.0.1"
LONG_PROMPT = 240


def vllm_server(launch, role):
    from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

    ranks, options, port = launch.get("rollout.tensor_model_parallel_size"), {}, get_free_port(HOST)[0]
    if role:
        from verl.workers.rollout.vllm_rollout.vllm_pd_replica import vLLMPDReplica

        transfer = vLLMPDReplica._build_kv_transfer_config(role, role, "nixl") | {"kv_buffer_device": "cpu"}
        options = {"disaggregation_role": role, "disaggregation_kv_transfer_config": transfer}
    variables = {"VLLM_NIXL_SIDE_CHANNEL_HOST": HOST, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port)}
    actor = ray.remote(vLLMHttpServer).options(runtime_env={"env_vars": variables})
    server = actor.remote(
        launch.get("rollout"), launch.get("model"), RolloutMode.STANDALONE, [], 0, 0, ranks, 1, "", **options
    )
    return server, (port, role)


def sglang_server(launch, role, port=get_free_port(HOST)[0]):  # noqa: B008  (both roles name the same one)
    from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer

    options = {"disaggregation_role": role, "disaggregation_bootstrap_port": port} if role else {}
    actor = ray.remote(SGLangHttpServer)
    return actor.remote(
        launch.get("rollout"), launch.get("model"), RolloutMode.STANDALONE, [], 0, 0, 1, "", 0, **options
    ), (HOST,)


def load_adapter(server, name, path):
    """Under the name that veRL's sync would give it."""
    if name == "vllm":
        from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_INT_ID, VLLM_LORA_NAME
        from vllm.lora.request import LoRARequest

        call = server.engine.add_lora(LoRARequest(VLLM_LORA_NAME, VLLM_LORA_INT_ID, path))
    else:
        from sglang.srt.managers.io_struct import LoadLoRAAdapterReqInput
        from verl.workers.rollout.sglang_rollout.utils import SGLANG_LORA_NAME

        call = server.tokenizer_manager.load_lora_adapter(
            LoadLoRAAdapterReqInput(lora_name=SGLANG_LORA_NAME, lora_path=path)
        )
    answer = asyncio.run_coroutine_threadsafe(call, server._server_task.get_loop()).result()
    assert getattr(answer, "success", answer), answer


def count_drafts(_server):
    from vllm.v1.metrics.reader import get_metrics_snapshot

    counters = {metric.name: metric for metric in get_metrics_snapshot()}
    return [counters[f"vllm:spec_decode_num_{kind}_tokens"].value for kind in ("accepted", "draft")]


def score_long_prompt(engine, launch, server):
    """The log-probs of a prompt of two blocks: from the engine's own code, and as a diagnosis asks for them."""
    ids = [2 + index * index % 13 for index in range(LONG_PROMPT)]
    params = {"max_tokens": 1, "prompt_logprobs": 0, "temperature": 0.0}
    output = ray.get(server.generate.remote(ids, params, "whole"))
    whole = [scores[0] for scores in output.extra_fields["prompt_logprobs"][:-1]]
    side = engine.live_side(Access(server, contextlib.nullcontext, True), launch)
    try:
        return whole, side.prefill(TraceRequest(ids, [0], ["/out"], True), 60).log_probs[1:]
    except TimError as refusal:
        return whole, str(refusal)


def main():
    config = composed(*sys.argv[1:])
    start_up(config, on_cpu=True)
    ray.init(**OmegaConf.to_container(config.ray_kwargs.ray_init, resolve=True) | {"num_cpus": 1})
    launch = Launch(config, prepare(config))
    name, rollout = launch.get("rollout.name"), launch.get("rollout")
    engine, start = engine_named(name), {"vllm": vllm_server, "sglang": sglang_server}[name]
    roles = ("prefill", "decode") if launch.get("rollout.disaggregation.enabled") else (None,)
    (server, address), *decoders = started = [start(launch, role) for role in roles]
    ray.get([each.launch_server.remote() for each, _ in started])
    if decoders:
        ray.get(server.set_pd_peer.remote([each for each, _ in decoders], *address))
    if os.path.exists("adapter"):
        workers.call_each([server], load_adapter, name, os.path.abspath("adapter"))

    engine.align([server], launch)
    if not engine.head_check_unsupported_reason(launch):
        assert heads_are_float32(launch, [server], AutoTokenizer.from_pretrained("model"))
    params = {
        "temperature": rollout.temperature,
        "top_k": rollout.top_k,
        "max_tokens": 12,
        "logprobs": True,
        "ignore_eos": True,
    }
    prompts = torch.load("prompts.pt")
    outputs = ray.get([server.generate.remote(ids, params, f"request{index}") for index, ids in enumerate(prompts)])
    rows = [
        (
            torch.tensor(ids + list(output.token_ids)),
            torch.tensor(output.log_probs),
            torch.tensor(output.routed_experts) if launch.tim.routing_replay else None,
            output.extra_fields.get("spec_num_verify_steps"),
        )
        for ids, output in zip(prompts, outputs, strict=True)
    ]
    if launch.get("rollout.engine_kwargs.vllm.speculative_config"):
        torch.save(*workers.call_each([server], count_drafts), "drafts.pt")
    if not engine.head_check_unsupported_reason(launch):
        torch.save(score_long_prompt(engine, launch, server), "scores.pt")
    held = {} if engine.sync_unsupported_reason(launch) else engine.read_weights({"engine": server})
    assert len(held) in (0, len(roles))
    torch.save((rows, [[rank.to_text() for rank in ranks] for ranks in held.values()]), "output.pt")


if __name__ == "__main__":
    main()
