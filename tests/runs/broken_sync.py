"""Imported by veRL in every process of a test run. For some versions, each sync delivers the same old weights."""

import os

import wrapt


@wrapt.when_imported("verl.workers.rollout.base")
def _freeze_weights(module):
    @wrapt.patch_function_wrapper(module.BaseRollout, "__init__")
    def with_a_broken_sync(original, adapter, args, kwargs):
        original(*args, **kwargs)
        update_weights, last_good = adapter.update_weights, []

        async def frozen(weights, global_steps=None, **options):
            weights = [(name, tensor.clone()) for name, tensor in weights]
            if not int(os.environ["BROKEN_FROM"]) <= global_steps <= float(os.environ.get("BROKEN_UNTIL", "inf")):
                last_good[:] = weights
            # The engine goes on reporting the version that it is told, so only its weights give the fault away.
            await update_weights(last_good, global_steps=global_steps, **options)

        adapter.update_weights = frozen
