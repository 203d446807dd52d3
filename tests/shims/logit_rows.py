"""Notes for how many tokens at once vLLM or SGLang computes logits, wherever that is more than a decode step's."""

import engine_events
import wrapt

_MANY = 100


def install(module):
    processor = getattr(module, "LogitsProcessorWithLoRA", None) or module.LogitsProcessor

    @wrapt.patch_function_wrapper(processor, "_get_logits")
    def noted(original, _, args, kwargs):
        if len(args[0]) > _MANY:
            engine_events.record("logits", tokens=len(args[0]))
        return original(*args, **kwargs)
