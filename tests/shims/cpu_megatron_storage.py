"""On a CPU, weights reach SGLang as pickled values, which name the function that loads them.

Megatron puts a stricter one in the place of torch's. It has to go by the name of that place, which SGLang knows.
"""


def install(safe_globals):
    if loader := getattr(safe_globals, "safe_load_from_bytes", None):
        loader.__module__, loader.__qualname__ = "torch.storage", "_load_from_bytes"
