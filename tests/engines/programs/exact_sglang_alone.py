"""As `exact_rollout`, through SGLang's own `Engine`, for the versions that veRL's server cannot start."""

import os
import sys

import sglang
import torch
from omegaconf import OmegaConf
from sglang.srt.utils import kill_process_tree

from tests.adapters.verl.configs import composed
from tim_adapters.verl.engines.sglang import _ask_ranks
from tim_adapters.verl.launch import prepare


def main():
    prepare(config := composed(*sys.argv[1:]))
    os.environ.update(config.ray_kwargs.ray_init.runtime_env.env_vars)
    rollout = config.actor_rollout_ref.rollout
    options = OmegaConf.to_container(rollout.engine_kwargs.sglang)
    engine = sglang.Engine(model_path="model", dtype=rollout.dtype, disable_cuda_graph=True, **options)
    params = {"temperature": rollout.temperature, "max_new_tokens": rollout.response_length, "ignore_eos": True}
    prompts, rows = torch.load("prompts.pt"), []
    for batch in (prompts[:1], prompts):
        outputs = engine.generate(input_ids=batch, sampling_params=params, return_logprob=True)
        for prompt, output in zip(batch, outputs, strict=True):
            log_probs = [step[0] for step in output["meta_info"]["output_token_logprobs"]]
            rows.append((prompt, list(output["output_ids"]), log_probs, None))
    torch.save({"rows": rows, "ranks": engine.loop.run_until_complete(_ask_ranks(engine))}, "output.pt")


if __name__ == "__main__":
    try:
        main()
    finally:  # Python would wait for SGLang's subprocesses for ever
        kill_process_tree(os.getpid(), include_parent=False)
