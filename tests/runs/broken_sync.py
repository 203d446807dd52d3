"""Imported by veRL in every process of a test run. Some syncs deliver the last good weights again, or no delta.

$LOST_SYNCS lists versions whose first delivery is lost, each as VERSION, or as VERSION@RANK for one rank alone.
From $BROKEN_FROM to $BROKEN_UNTIL, every delivery is. With $LOST_TENSORS, only those whose names hold that are.
"""

import os
from collections import Counter

import wrapt


def _is_lost(version, delivery):
    if float(os.environ.get("BROKEN_FROM", "inf")) <= version <= float(os.environ.get("BROKEN_UNTIL", "inf")):
        return True
    return delivery == 1 and bool({f"{version}", f"{version}@{os.environ['RANK']}"} & _lost_once())


def _lost_once():
    return set(os.environ.get("LOST_SYNCS", "").split())


@wrapt.when_imported("verl.workers.rollout.base")
def _lose_weights(module):
    @wrapt.patch_function_wrapper(module.BaseRollout, "__init__")
    def with_a_broken_sync(original, adapter, args, kwargs):
        from verl.workers.rollout.utils import ensure_async_iterator

        original(*args, **kwargs)
        update_weights = adapter.update_weights
        deliveries = Counter()
        last_good = {}

        async def lossy(weights, global_steps=None, **options):
            is_adapter = bool(options.get("peft_config") and options.get("base_sync_done"))
            deliveries[global_steps, is_adapter] += 1
            is_lost = _is_lost(global_steps, deliveries[global_steps, is_adapter])
            if options.get("wire_format") == "delta_flush":
                flushes = list(weights)
                return await update_weights([] if is_lost else flushes, global_steps=global_steps, **options)
            weights = [(name, tensor.clone()) async for name, tensor in ensure_async_iterator(weights)]
            if not is_lost:
                last_good[is_adapter] = weights
            delivered = last_good.get(is_adapter) or [(name, tensor / 2) for name, tensor in weights]
            if part := os.environ.get("LOST_TENSORS"):
                delivered = [old if part in old[0] else new for old, new in zip(delivered, weights, strict=True)]
            # The engine goes on reporting the version that it is told, so only its weights give the fault away.
            copies = [(name, tensor.clone()) for name, tensor in delivered]
            return await update_weights(iter(copies), global_steps=global_steps, **options)

        adapter.update_weights = lossy
