"""Imported by veRL in every process of a test run. $FAULTS has a fault's name for each step, or `none`.

None of them shows in a config or in the weights.
"""

import os
import re
from pathlib import Path
from unittest import mock

import torch
import wrapt

_STEP = Path(os.environ["TIM_TEST_FOLDER"], "step")


def _is_on(fault):
    return _STEP.exists() and os.environ["FAULTS"].split()[int(_STEP.read_text()) - 1] == fault


@wrapt.when_imported("verl.trainer.ppo.v1.trainer_base")
def _tell_step(module):
    @wrapt.patch_function_wrapper(module.PPOTrainer, "step")
    def told(step, trainer, args, kwargs):
        _STEP.write_text(str(trainer.global_steps))
        return step(*args, **kwargs)


@wrapt.when_imported("vllm.model_executor.models.llama")
def _break_engine(module):
    @wrapt.patch_function_wrapper(module.LlamaAttention, "forward")
    def with_the_default_theta(forward, attention, args, kwargs):
        if not _is_on("default_theta"):
            return forward(*args, **kwargs)
        rope = attention.rotary_emb
        if "wrong_cache" not in vars(rope):
            with mock.patch.object(rope, "base", 1e4):
                rope.wrong_cache = rope._compute_cos_sin_cache().to(rope.cos_sin_cache)
        with mock.patch.dict(rope._buffers, cos_sin_cache=rope.wrong_cache):
            return forward(*args, **kwargs)


def _doubled(_, args, output):
    if not _is_on("doubled_mlp"):
        return output
    return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output


def _dropped(_, args, output):
    return torch.nn.functional.dropout(output, 0.1) if _is_on("dropout") else output


@wrapt.when_imported("verl.workers.engine_workers")
def _break_trainer(module):
    @wrapt.patch_function_wrapper(module.TrainingWorker, "reset")
    def with_faults(reset, worker, args, kwargs):
        reset(*args, **kwargs)
        torch.manual_seed(0)  # veRL leaves an FSDP worker unseeded
        chunks = worker.engine.module
        for chunk in chunks if isinstance(chunks, list) else [chunks]:
            for name, layer in chunk.named_modules():
                if match := re.search(r"\.(?:layers|h)\.(\d+)$", name):
                    layer.mlp.register_forward_hook(_dropped)
                    if getattr(layer, "layer_number", int(match[1]) + 1) == 2:
                        layer.mlp.register_forward_hook(_doubled)
