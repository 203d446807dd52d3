"""Imported by veRL in every process of a test run. Notes each read from the queue, and disturbs two steps."""

import json
import os
from pathlib import Path

import torch
import wrapt

# At these steps: rank 1 fails to fetch its first routes, and a user's trainer rewrites a row after the recompute.
FAILED_FETCH, REWRITTEN_ROW = 2, 3
_failures = []


def _path(name):
    return Path(os.environ["TIM_TEST_FOLDER"], name)


def _watch_reads(module):
    @wrapt.patch_function_wrapper(module.AsyncTransferQueueClient, "async_get_data")
    def noted(read, _, args, kwargs):
        meta = args[0]
        step = int(_path("step").read_text()) if _path("step").exists() else 0
        rank = os.environ.get("RANK", "driver")
        with _path("reads.jsonl").open("a") as log:
            print(json.dumps({"step": step, "rank": rank, "fields": meta.field_names, "rows": meta.size}), file=log)
        if (step, rank, meta.field_names) == (FAILED_FETCH, "1", ["routed_experts"]) and not _failures:
            _failures.append(step)
            raise TimeoutError("a storage unit was made to time out")
        return read(*args, **kwargs)


def _watch_trainer(module):
    @wrapt.patch_function_wrapper(module.PPOTrainer, "step")
    def told(step, trainer, args, kwargs):
        _path("step").write_text(str(trainer.global_steps))
        return step(*args, **kwargs)

    @wrapt.patch_function_wrapper(module.PPOTrainer, "_compute_advantage")
    def then_rewrite(compute, trainer, args, kwargs):
        batch = compute(*args, **kwargs)
        if trainer.global_steps == REWRITTEN_ROW:
            unknown = torch.full((batch.tags[0]["response_len"],), torch.nan)
            module.tq.kv_put(batch.keys[0], batch.partition_id, fields={"rollout_log_probs": unknown})
        return batch


if "TIM_TEST_FOLDER" in os.environ:  # and not in pytest's own process
    wrapt.register_post_import_hook(_watch_reads, "transfer_queue.client")
    wrapt.register_post_import_hook(_watch_trainer, "verl.trainer.ppo.v1.trainer_base")
