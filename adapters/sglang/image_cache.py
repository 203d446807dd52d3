"""Before 1.0, SGLang keeps the vision tower's output for each image, and goes on using it under new weights."""

import sys

from tim_adapters.patch import Original, patch

# Where its versions have that cache.
_MODULES = ("sglang.srt.managers.mm_utils", "sglang.srt.managers.mm_schedule")


def install() -> None:
    _flush.install_on_import(optional=True)


@patch("sglang.srt.managers.scheduler:Scheduler.flush_cache", expects=())
def _flush(original: Original, *args: object, **kwargs: object) -> object:
    """`repair`, through `TIM_SGLANG_IMAGES=1`: empties the cache of image embeddings with the prefix cache."""
    for module in _MODULES:
        if (cache := getattr(sys.modules.get(module), "embedding_cache", None)) is not None:
            cache.clear()
    return original(*args, **kwargs)
