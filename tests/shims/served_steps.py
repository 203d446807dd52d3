"""Records the tokens of each step that exact mode's model runs in an engine, and vLLM's preemptions."""

import wrapt
from engine_events import record


def _preempt(original, _scheduler, args, kwargs):
    record("preemption")
    return original(*args, **kwargs)


def install(module):
    if module.__name__.startswith("vllm"):
        wrapt.wrap_function_wrapper(module.Scheduler, "_preempt_request", _preempt)
        return
    hidden_states = module.ServedModel.hidden_states

    def recorded(model, step, ids, positions):
        if not isinstance(step, module.Uncached):
            record("step", ids=ids.tolist(), positions=positions.tolist(), ranks=model.sharding.size)
        return hidden_states(model, step, ids, positions)

    module.ServedModel.hidden_states = recorded
