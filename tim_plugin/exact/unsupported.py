"""Why a model cannot be made exact. tests/exact/families.py tries every family that is not refused here."""

from torch import nn

from tim_plugin.exact import deltanet
from tim_plugin.hf.structure import whole_models

# Their checkpoints come with a vision tower, which text does not use.
_WITH_TOWER = ("qwen3_5", "qwen3_5_moe")
_OWN_ATTENTION = "its attention does not use transformers' AttentionInterface"
_OTHER_RECURRENCE = "it has stateful or recurrent layers other than Qwen's Gated DeltaNet"
_NOT_TEXT = "it is not a text-only decoder"
# What a config does not show.
_BY_REASON = {
    _OWN_ATTENTION: "git openai-gpt reformer",
    _NOT_TEXT: "gemma3n musicgen musicgen_melody",
    "its own positions do not start at 0, as an engine's do": (
        "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod"
    ),
    "it calls a sum that has no batch-invariant kernel": "dbrx gemma3n_text",
    "it computes its own attention mask from the values": "doge",
    "it calls an attention layer more than once in a pass": "diffllama dory hrm_text",
    "it computes its rotary angles in float64": "ergo",
    _OTHER_RECURRENCE: "xlstm",
    "it groups its tokens into patches": "blt",
    "it is a draft model, which reads another's cache": "gemma4_assistant gemma4_unified_assistant",
}
REFUSED_FAMILIES = {family: reason for reason, families in _BY_REASON.items() for family in families.split()}


def unsupported_reason(model: nn.Module) -> str | None:
    whole = whole_models(model)
    config = whole[0].config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    hybrid = bool(deltanet.delta_nets(model))
    if hybrid:
        other_layers.discard("linear_attention")
    has_tower = config is not whole[0].config and whole[0].config.model_type not in _WITH_TOWER
    rope = str(getattr(config, "rope_parameters", None))
    reasons = {
        _NOT_TEXT: has_tower,
        "it is all or half of an encoder-decoder": config.is_encoder_decoder or hasattr(config, "encoder_layers"),
        _OTHER_RECURRENCE: getattr(whole[0], "_is_stateful", False) and not hybrid,
        "its convolution's activation is not SiLU": hybrid and config.hidden_act not in ("silu", "swish"),
        f"it has {' and '.join(sorted(other_layers))} layers": other_layers,
        _OWN_ATTENTION: not whole[-1]._can_set_attn_implementation(),
        "its attention is sparse": getattr(config, "index_topk", None),
        "its RoPE frequencies follow the longest sequence in the batch": "'dynamic'" in rope or "'longrope'" in rope,
        "its weights are quantised": getattr(whole[0], "is_quantized", False),
    }
    return next((reason for reason, applies in reasons.items() if applies), REFUSED_FAMILIES.get(config.model_type))
