"""Starts vLLM with data and expert parallel 2, and saves the fingerprints that the guard reads from it."""

import asyncio
from types import SimpleNamespace

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM

from tim_adapters.verl.engines import vllm


async def main():
    arguments = AsyncEngineArgs(
        "model",
        dtype="bfloat16",
        enforce_eager=True,
        data_parallel_size=2,
        enable_expert_parallel=True,
        max_model_len=64,
        max_num_batched_tokens=64,
        max_num_seqs=2,
        block_size=32,
        kv_cache_memory_bytes=16 << 20,
        compilation_config={"custom_ops": ["none"]},
        worker_extension_cls=vllm._EXTENSION,
    )
    engine = AsyncLLM.from_engine_args(arguments)
    try:
        stock = await engine.collective_rpc("tim_fingerprint")
        ours = await vllm._ask_ranks(SimpleNamespace(engine=engine))
        torch.save(([text for _, text in stock], ours), "output.pt")
    finally:
        engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main())
