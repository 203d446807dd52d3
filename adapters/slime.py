"""slime's custom TIS hook: --use-tis --custom-tis-function-path tim_adapters.slime.correct

With --get-mismatch-metrics in the place of --use-tis, it only measures.
"""

import functools
import json

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tim_plugin import TimConfig, TimError
from tim_plugin.config.recipes import load_recipes, refuse_keys
from tim_plugin.log import logger
from tim_plugin.step.auto_threshold import is_auto
from tim_plugin.step.per_token import correct_tokens, measure_tokens

_LOSS_ONLY = "its hook sees only log-probs and the loss"
_UNSUPPORTED = {
    "routing_replay": "use slime's --use-rollout-routing-replay",
    "bypass": "use slime's --use-rollout-logprobs",
    "denominator": "its hook sees one micro-batch, and not how many tokens the batch kept",
    "capture": "its hook sees no token ids. `tim doctor` reads what --save-debug-train-data writes",
    "on_incident": "it has no guard",
    "score_centering": "its hook sees no logits",
    **dict.fromkeys(("fp32_router", "match_quantization", "fp16"), _LOSS_ONLY),
    **dict.fromkeys(("fp32_lm_head", "sampling_replay", "exact", "losses", "agent", "diagnose"), _LOSS_ONLY),
}


def correct(
    args: object,
    *,
    pg_loss: Tensor,
    train_log_probs: list[Tensor],
    rollout_log_probs: list[Tensor],
    loss_masks: list[Tensor],
    **_: object,
) -> tuple[Tensor, list[Tensor], dict[str, Tensor]]:
    """`args.tim` names the recipes. The masks go back unchanged, since slime applies them to entropy and KL too."""
    recipes = json.dumps(getattr(args, "tim", None))
    config = _config(recipes) if getattr(args, "use_tis", True) else _unused(recipes)
    if getattr(args, "context_parallel_size", 1) > 1:
        raise TimError("context parallelism is not supported in slime: its hook sees only a part of each sequence")
    lengths = [len(row) for row in loss_masks]
    for name, rows in (("train_log_probs", train_log_probs), ("rollout_log_probs", rollout_log_probs)):
        if [len(row) for row in rows] != lengths:
            raise TimError(f"{name} has rows of {[len(row) for row in rows]} tokens, and loss_masks of {lengths}")

    def padded(rows: list[Tensor]) -> Tensor:
        # The extra column is for a micro-batch whose responses are all empty.
        return torch.nn.functional.pad(pad_sequence(rows, batch_first=True).to(pg_loss.device), (0, 1))

    columns = padded(rollout_log_probs), padded(train_log_probs), padded(loss_masks)
    real = padded([torch.ones_like(row, dtype=torch.bool) for row in loss_masks])
    if config.corrections:
        weights, metrics = correct_tokens(config, *columns)
        pg_loss = pg_loss * weights[real]
    else:
        metrics = measure_tokens(*columns)
    return pg_loss, loss_masks, {name: values[real] for name, values in metrics.items()}


@functools.cache
def _unused(given: str) -> TimConfig:
    """slime calls the hook for --get-mismatch-metrics too, which must leave the loss alone."""
    recipes = json.loads(given)
    if recipes not in (None, "monitor"):
        logger.warning("Without --use-tis the mismatch is only measured, and `tim: %s` has no effect.", recipes)
    return load_recipes("monitor")


@functools.cache
def _config(given: str) -> TimConfig:
    if (recipes := json.loads(given)) is None:
        raise TimError("no recipe is named. Put a line such as `tim: tis` in the file given as --custom-config-path")
    config = load_recipes(recipes)
    refuse_keys(config, "slime", _UNSUPPORTED)
    if config.guard != "none":
        refuse_keys(config, "slime", {"guard": _LOSS_ONLY})
    for method, _ in config.active_corrections(needs_policy=True):
        raise TimError(f"{method.name} is not supported in slime: its hook passes neither advantages nor the policy")
    if "m2po" in config.corrections:
        raise TimError("m2po is not supported in slime: it ranks a whole batch, and the hook sees one micro-batch")
    for method, options in config.active_corrections(needs_policy=False):
        if is_auto(method, options):
            raise TimError(
                f"{method.name} with a threshold of auto is not supported in slime: it compares the rows of a whole "
                "batch, and the hook sees one micro-batch. Give a number, which `tim calibrate` fits to what "
                "--save-debug-train-data writes"
            )
    return config
