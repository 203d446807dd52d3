"""Imported by veRL in every process of a test run. Notes each use of the queue, and disturbs two steps."""

import json
import os
from pathlib import Path

import torch
import wrapt

# At these steps: rank 0 fails to fetch its first routes, and a user's trainer rewrites a row after the recompute.
FAILED_FETCH, REWRITTEN_ROW = 2, 3
_failures = []


def _path(name):
    return Path(os.environ["TIM_TEST_FOLDER"], name)


def _note(file, fields, rows):
    step = int(_path("step").read_text()) if _path("step").exists() else 0
    rank = os.environ.get("RANK", "driver")
    with _path(file).open("a") as log:
        print(json.dumps({"step": step, "rank": rank, "fields": fields, "rows": rows}), file=log)
    return step, rank


def _watch_queue(module):
    @wrapt.patch_function_wrapper(module.AsyncTransferQueueClient, "async_get_data")
    def noted_read(read, _, args, kwargs):
        meta = args[0]
        step, rank = _note("reads.jsonl", meta.field_names, meta.size)
        if (step, rank, meta.field_names) == (FAILED_FETCH, "0", ["routed_experts"]) and not _failures:
            _failures.append(step)
            raise TimeoutError("a storage unit was made to time out")
        return read(*args, **kwargs)

    @wrapt.patch_function_wrapper(module.AsyncTransferQueueClient, "async_put")
    def noted_write(write, _, args, kwargs):
        data = args[0] if args else kwargs["data"]
        _note("writes.jsonl", list(data.keys()), len(data))
        return write(*args, **kwargs)


def traffic(run, file, step, field, *ranks):
    """The number of rows in each read or write."""
    calls = map(json.loads, (run.folder / file).read_text().splitlines())
    return [
        call["rows"] for call in calls if call["step"] == step and call["rank"] in ranks and field in call["fields"]
    ]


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
    wrapt.register_post_import_hook(_watch_queue, "transfer_queue.client")
    wrapt.register_post_import_hook(_watch_trainer, "verl.trainer.ppo.v1.trainer_base")
