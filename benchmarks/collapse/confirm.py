"""The same run through `verl.trainer.main_ppo`, with its checkpoints put before the same judge."""

import shutil
from pathlib import Path
from typing import Any

import pandas

from benchmarks.collapse import models, task
from benchmarks.collapse.grid import ARMS, OBJECTIVES, PUBLISHED, Run, Setting
from benchmarks.collapse.training import Trainer, prompts_of
from tim_plugin.cli import demo

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"


def confirm(run: Run, setting: Setting, start: Path, folder: Path) -> dict[str, Any]:
    """Works in `folder`, which it empties first. Returns what `training.train` does."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(start, folder / "model")
    arm, objective, threshold = ARMS[run.arm], OBJECTIVES[run.objective], Trainer(run, setting, start).threshold
    _write_dataset(folder / "data.parquet", run, setting)
    prompts = setting.batch // objective.group
    settings = demo.verl_settings(folder, setting.steps) | {
        "algorithm.adv_estimator": objective.estimator,
        "data.train_batch_size": prompts,
        "data.shuffle": False,
        "data.max_prompt_length": setting.longest + 1,
        "data.max_response_length": setting.longest + 1,
        f"{_ROLLOUT}.n": objective.group,
        f"{_ROLLOUT}.quantization": arm.quantization,
        f"{_ROLLOUT}.seed": run.seed,
        f"{_ACTOR}.ppo_mini_batch_size": prompts // objective.mini_batches,
        f"{_ACTOR}.ppo_micro_batch_size_per_gpu": setting.batch // objective.mini_batches,
        f"{_ACTOR}.optim.lr": setting.learning_rate(run.objective),
        f"+{_ACTOR}.fsdp_config.mixed_precision.param_dtype": "fp32",
        f"{_ACTOR}.checkpoint.save_contents": ["hf_model"],
        "reward.custom_reward_function.path": Path(task.__file__),
        "trainer.save_freq": setting.judge_every,
    }
    for name, options in PUBLISHED.get(run.arm, {}).items():
        settings |= {f"++tim.corrections.{name}.{option}": value for option, value in options.items()}
    if threshold is not None:
        settings["++tim.corrections.sequence_rejection.threshold"] = threshold
    steps = list(demo.train(demo.verl_command(f"+tim={arm.recipe}", *demo.as_overrides(settings)), folder))
    saved = range(setting.judge_every, setting.steps + 1, setting.judge_every)
    checkpoints = [start, *(folder / f"checkpoints/global_step_{step}/actor/huggingface" for step in saved)]
    return {
        "threshold": threshold,
        "judged": [models.judge(models.load(each), setting) for each in checkpoints],
        "steps": steps,
    }


def _write_dataset(path: Path, run: Run, setting: Setting) -> None:
    prompts = [prompt for step in range(1, setting.steps + 1) for prompt in prompts_of(run, setting, step)]
    rows = [
        {
            "data_source": "sort",
            "prompt": [{"role": "user", "content": task.text(prompt)}],
            "reward_model": {"style": "rule", "ground_truth": task.text(task.answer(prompt))},
            "extra_info": {"index": index},
        }
        for index, prompt in enumerate(prompts)
    ]
    pandas.DataFrame(rows).to_parquet(path)
