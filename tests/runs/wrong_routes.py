"""Saves each step's batch as veRL's trainer holds it, and then, at step 1, sends each token to other experts."""

import os
from pathlib import Path

import torch
import wrapt
from tensordict import TensorDict

_FIELDS = ["input_ids", "routed_experts", "rollout_log_probs", "old_log_probs"]


@wrapt.when_imported("verl.trainer.ppo.v1.trainer_base")
def _watch(module):
    @wrapt.patch_function_wrapper(module.PPOTrainer, "_compute_old_log_prob")
    def logged(recompute, trainer, args, kwargs):
        batch = args[0]
        where = {"keys": batch.keys, "partition_id": batch.partition_id}
        result = recompute(*args, **kwargs)
        data = module.tq.kv_batch_get(**where, select_fields=_FIELDS)
        rows = [{name: data[name][row].clone() for name in _FIELDS} for row in range(len(batch))]
        torch.save(rows, Path(os.environ["TIM_TEST_FOLDER"], f"batch{trainer.global_steps}.pt"))
        if trainer.global_steps == 1:  # while the policy is still uncertain enough for its experts to matter
            _reroute(module.tq, where)
            return recompute(*args, **kwargs)
        return result


def _reroute(tq, where):
    rows = tq.kv_batch_get(**where, select_fields=["routed_experts"])["routed_experts"].unbind()
    experts = 1 + max(int(row.max()) for row in rows)
    rows = [(row + 1) % experts if row.any() else row for row in rows]  # veRL's padding rows are all zero
    shifted = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    tq.kv_batch_put(**where, fields=TensorDict({"routed_experts": shifted}, batch_size=len(rows)))
