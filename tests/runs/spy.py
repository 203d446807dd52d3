"""Imported by veRL in every process of a test run. Saves each update's batch and weights."""

import os
from pathlib import Path

import ray
import torch
import wrapt

FIELDS = ["prompts", "responses", "response_mask", "rollout_log_probs", "old_log_probs", "advantages", "returns"]
DRAWS = ("tim_sets", "tim_top")


def _full_weights(process):
    worker = next(worker for worker in process.worker_dict.values() if getattr(worker, "actor", None))
    return {name: value.full_tensor().detach().clone() for name, value in worker.actor.engine.module.named_parameters()}


def _record(trainer, rows, update):
    if os.environ.get("SPY_NO_UPDATES"):
        return update()

    def weights():
        return ray.get([worker.__ray_call__.remote(_full_weights) for worker in trainer.actor_rollout_wg.workers])[0]

    before, result, folder = weights(), update(), Path(os.environ["TIM_TEST_FOLDER"])
    rows = [
        {name: values if isinstance(values, str) else values.clone() for name, values in row.items()} for row in rows
    ]
    record = {"step": trainer.global_steps, "rows": rows, "before": before, "after": weights()}
    torch.save(record, folder / f"update-{len(list(folder.glob('update-*'))):03d}.pt")
    return result


@wrapt.when_imported("verl.trainer.ppo.v1.trainer_base")
def _watch_v1(module):
    def get(batch, fields):
        return module.tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=fields)

    @wrapt.patch_function_wrapper(module.PPOTrainer, "_balance_batch")
    def in_a_fixed_order(original, trainer, args, kwargs):
        # Rows arrive in the order in which they finished, and a float sum depends on its order.
        batch = args[0]
        places = [
            (int(index), key.split("_")[1:])
            for index, key in zip(get(batch, ["index"])["index"], batch.keys, strict=True)
        ]
        batch.reorder(sorted(range(len(batch)), key=places.__getitem__))
        return original(*args, **kwargs)

    @wrapt.patch_function_wrapper(module.PPOTrainer, "_update_actor")
    def update(original, trainer, args, kwargs):
        data = get(args[0], [*FIELDS, "rm_scores"])
        rows = [
            dict(zip(data.keys(), row, strict=True)) for row in zip(*(v.unbind() for v in data.values()), strict=True)
        ]
        for row, key in zip(rows, args[0].keys, strict=True):
            row["segment"] = torch.tensor(int(key.split("_")[-1]))
        for row, fields in zip(rows, get(args[0], ["extra_fields"])["extra_fields"], strict=True):
            row |= {name: fields[name] for name in DRAWS if name in fields}
        if os.environ.get("SPY_ROUTES"):
            rows[0]["routes"] = get(args[0], ["routed_experts"])["routed_experts"].values()
        return _record(trainer, rows, lambda: original(*args, **kwargs))


@wrapt.when_imported("verl.workers.rollout.replica")
def _break_routes(module):
    """On request: under one version of the weights, the engine's routes are all zero."""
    version = os.environ.get("SPY_ZERO_ROUTES_AT")

    def zero_routes(output, **fields):
        if str(fields["extra_fields"]["global_steps"]) == version:
            fields["routed_experts"] = fields["routed_experts"] * 0
        original(output, **fields)

    if version:
        original, module.TokenOutput.__init__ = module.TokenOutput.__init__, zero_routes


@wrapt.when_imported("verl.workers.rollout.replica")
def _flip_a_bit(module):
    """On request: from one version of the weights on, the last bit of each rollout's first log-prob is wrong."""
    version = os.environ.get("SPY_FLIP_BIT_FROM")

    def flip(output, **fields):
        if fields.get("log_probs") and fields["extra_fields"]["global_steps"] >= int(version):
            bits = torch.tensor(fields["log_probs"][0]).view(torch.int32) ^ 1
            fields["log_probs"] = [bits.view(torch.float32).item(), *fields["log_probs"][1:]]
        original(output, **fields)

    if version:
        original, module.TokenOutput.__init__ = module.TokenOutput.__init__, flip


@wrapt.when_imported("verl.trainer.ppo.ray_trainer")
def _watch_older(module):
    @wrapt.patch_function_wrapper(module.RayPPOTrainer, "_update_actor")
    def update(original, trainer, args, kwargs):
        data, rows = args[0].batch, []
        for index, attended in enumerate(data["attention_mask"].bool()):
            prompt, response = attended.split([data["prompts"].shape[1], data["responses"].shape[1]])
            rows.append({n: data[n][index][prompt if n == "prompts" else response] for n in [*FIELDS, "rm_scores"]})
        if os.environ.get("SPY_ROUTES"):
            rows[0]["routes"] = data["routed_experts"]
        return _record(trainer, rows, lambda: original(*args, **kwargs))
