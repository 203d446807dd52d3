"""Starts veRL's SGLang server with a tokenizer, outside a run, and asks for routes before and after our patch."""

import asyncio
import os
from unittest.mock import patch

import torch
from sglang.srt.utils import kill_process_tree
from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer

from tim_adapters.verl.engines import sglang as sglang_routes


async def main():
    engine_kwargs, prompt = torch.load("input.pt")
    config = RolloutConfig(
        name="sglang",
        load_format="auto",
        skip_tokenizer_init=False,
        enable_rollout_routing_replay=True,
        enforce_eager=True,
        tensor_model_parallel_size=1,
        max_num_seqs=4,
        engine_kwargs={"sglang": engine_kwargs},
    )
    model = HFModelConfig(path="model", override_config={"attn_implementation": "sdpa"})
    with patch("ray.util.get_node_ip_address", return_value="127.0.0.1"):  # no Ray is running to ask
        server = SGLangHttpServer(config, model, RolloutMode.STANDALONE, [], 0, 0, 1, "", 0)
    await server.launch_server()

    async def generate(request_id):
        output = await server.generate(prompt, {"max_new_tokens": 24, "ignore_eos": True}, request_id)
        return torch.tensor(prompt + output.token_ids), torch.tensor(output.routed_experts)

    (unpatched,) = await asyncio.gather(generate("before"), return_exceptions=True)
    sglang_routes.install(server)
    torch.save((repr(unpatched), *await generate("after")), "output.pt")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    finally:  # Python would wait for SGLang's subprocesses for ever
        kill_process_tree(os.getpid(), include_parent=False)
