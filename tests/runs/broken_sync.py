"""Imported by veRL in every process of a test run. From one version on, each sync delivers the same old weights."""

import os

import wrapt


@wrapt.when_imported("tim_adapters.verl.cpu.rollout")
def _freeze_weights(module):
    update_weights = module.ServerAdapter.update_weights

    async def frozen(self, weights, global_steps=None, **options):
        weights = [(name, tensor.clone()) for name, tensor in weights]
        if global_steps < int(os.environ["BROKEN_FROM"]):
            self.last_good = weights
        # The engine goes on reporting the version that it is told, so only its weights give the fault away.
        await update_weights(self, self.last_good, global_steps, **options)

    module.ServerAdapter.update_weights = frozen
