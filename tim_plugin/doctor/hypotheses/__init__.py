"""One file a cause. Each names its `CAUSE`, and has one or more of:

- `mark(table)`, the tokens whose rollout log-probs have this defect, with `WHAT` and `FIX`;
- `from_shape(table)`, a `Finding` if the pattern of the gap points to this cause, with no model;
- `trials(fit)`, the `Change`s under which a model might reproduce one side's log-probs.
"""

from tim_plugin.doctor.hypotheses import (
    filler_log_probs,
    logits_processor,
    non_finite,
    packing_leak,
    position_ids,
    precision,
    retokenized,
    routing,
    stale_prefix_cache,
    stale_weights,
    temperature,
    token_shift,
    truncated_sampling,
)

DEFECTS = (non_finite, filler_log_probs)
# Patterns that say where the gap is, most specific first, and those that say what it does to the distribution.
PLACES = (token_shift, packing_leak, position_ids, logits_processor, retokenized)
DISTORTIONS = (logits_processor, truncated_sampling, temperature)
PATTERNS = (*DISTORTIONS, stale_prefix_cache)
# Experiments that are always worth their cost, and those that are run only on a gap beyond the noise.
CHEAP = (token_shift, temperature, truncated_sampling, logits_processor, stale_weights)
COSTLY = (routing, stale_prefix_cache, packing_leak, position_ids, precision, retokenized)
