"""Imported in every process of a test run. Notes how many ranks' fingerprints each answer of SGLang holds."""

import os
from pathlib import Path

import wrapt


@wrapt.when_imported("tim_adapters.sglang.weights")
def _watch(module):
    @wrapt.patch_function_wrapper(module, "ranks_in")
    def counted(split, _, args, kwargs):
        ranks = split(*args, **kwargs)
        with Path(os.environ["TIM_TEST_FOLDER"], "ranks.txt").open("a") as log:
            print(len(ranks), file=log)
        return ranks
