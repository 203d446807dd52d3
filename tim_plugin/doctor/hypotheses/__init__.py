"""One file a cause. Each names its `CAUSE`, and has one or more of:

- `mark(table)`, the tokens whose rollout log-probs have this defect, with `WHAT` and `FIX`;
- `from_shape(table)`, a `Finding` if the pattern of the gap points to this cause, with no model;
- `trials(fit)`, the `Change`s under which a model might reproduce one side's log-probs.
"""

from tim_plugin.doctor.hypotheses import (
    constrained_decoding,
    dropout,
    filler_log_probs,
    logit_scale,
    logits_processor,
    model_setting,
    non_finite,
    packing_leak,
    position_ids,
    precision,
    retokenized,
    router_bias,
    routing,
    soft_cap,
    stale_prefix_cache,
    stale_weights,
    temperature,
    token_shift,
    truncated_sampling,
)

DEFECTS = (non_finite, filler_log_probs)
# Patterns that say where the gap is, most specific first, and those that say what it does to the distribution.
PLACES = (token_shift, constrained_decoding, packing_leak, dropout, position_ids, logits_processor, retokenized)
DISTORTIONS = (constrained_decoding, logits_processor, truncated_sampling, temperature)
PATTERNS = (*DISTORTIONS, stale_prefix_cache)
# Experiments that need only logits, all that are always worth their cost, and those for a gap beyond the noise.
ON_LOGITS = (token_shift, logit_scale, soft_cap, temperature, truncated_sampling, logits_processor)
CHEAP = (*ON_LOGITS, stale_weights)
COSTLY = (routing, router_bias, stale_prefix_cache, packing_leak, position_ids, model_setting, precision, retokenized)
