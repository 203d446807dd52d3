"""transformers 5.10 counts no tile in an image that is not cut up, on which vLLM's Idefics3 fails."""

import wrapt


def _at_least_one(count, _processor, args, kwargs):
    tiles, *grid = count(*args, **kwargs)
    return max(tiles, 1), *grid


def install(module):
    wrapt.wrap_function_wrapper(getattr(module, module.__all__[0]), "get_number_of_image_patches", _at_least_one)
