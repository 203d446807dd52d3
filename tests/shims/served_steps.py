"""Records the tokens of each step that exact mode's model runs in an engine."""

from engine_events import record


def install(module):
    hidden_states = module.ServedModel.hidden_states

    def recorded(model, step, ids, positions):
        if not isinstance(step, module.Uncached):
            record("step", ids=ids.tolist(), positions=positions.tolist(), ranks=model.sharding.size)
        return hidden_states(model, step, ids, positions)

    module.ServedModel.hidden_states = recorded
