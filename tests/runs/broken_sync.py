"""Imported by veRL in every process of a test run. From one version on, the engine drops the weights it is sent."""

import os

import wrapt


@wrapt.when_imported("tim_adapters.verl.cpu.server")
def _drop_weights(module):
    load_weights = module.Server.load_weights

    async def dropping(self, tensors, version, *args):
        if version < int(os.environ["BROKEN_FROM"]):
            await load_weights(self, tensors, version, *args)
        self.version = version  # as veRL's own servers do, it reports the version that it was told

    module.Server.load_weights = dropping
