"""One real `GRPOTrainer` step under plain SGD. As a program, it runs a saved request."""

import copy
import functools
import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig
from trl.generation import vllm_generation

from tests.adapters.trl.expected import GROUP, LEARNING_RATE, ROWS, reward
from tim_adapters.trl import GRPOTrainer
from tim_plugin import generate
from tim_plugin.hf.precision import quantize


def train(folder, model, tim, ranks=1, frozen=False, **options):
    """Returns the trainer. Unless it uses vLLM, rollouts come from 4-bit weights, and each rank saves its own.

    A `frozen` engine keeps the first weights.
    """

    def rollout(prompts, trainer):
        engine = AutoModelForCausalLM.from_pretrained(model)
        weights = copy.deepcopy(trainer.model.state_dict())
        if not frozen:
            engine.load_state_dict({name: quantize(w, "int4") if w.dim() > 1 else w for name, w in weights.items()})
        ids, rank = trainer.processing_class(prompts)["input_ids"], trainer.accelerator.process_index
        sampled = list(zip(map(len, ids), generate(engine, ids, 8, seed=rank), strict=True))
        result = {
            "prompt_ids": ids,
            "completion_ids": [trajectory.token_ids[start:] for start, trajectory in sampled],
            # Rows of a group often begin alike, and rounding would decide which of two such tokens M2PO drops.
            "logprobs": [
                [value - 1e-3 * (row + 16 * rank) for value in trajectory.rollout_log_probs[start:]]
                for row, (start, trajectory) in enumerate(sampled)
            ],
        }
        (folder / f"rollout{rank}.json").write_text(json.dumps(result))
        return result

    settings = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "max_steps": 1,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": ROWS // 4 // ranks,
        "num_generations": GROUP,
        "max_completion_length": 8,
        "loss_type": "dapo",
        "scale_rewards": "none",
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "router_aux_loss_coef": 0,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer = GRPOTrainer(
        model=str(model),
        reward_funcs=reward,
        args=GRPOConfig(**settings | options),
        train_dataset=Dataset.from_dict({"prompt": [f"{'this ' * (i % 3)}digit : {i % 3 + 1}" for i in range(64)]}),
        processing_class=AutoTokenizer.from_pretrained(model),
        rollout_func=None if options.get("use_vllm") else rollout,
        tim=tim,
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    here = Path.cwd()
    if hasattr(vllm_generation, "LLM"):  # what vLLM needs on a CPU, and TRL has no option for
        on_cpu = {"block_size": 32, "kv_cache_memory_bytes": 16 << 20, "compilation_config": {"custom_ops": ["none"]}}
        vllm_generation.LLM = functools.partial(vllm_generation.LLM, enforce_eager=True, **on_cpu)
    finished = train(here, here / "model", **json.loads(sys.argv[1]))
    if finished.accelerator.is_main_process:
        torch.save((finished.model.state_dict(), finished.state.log_history), "output.pt")
