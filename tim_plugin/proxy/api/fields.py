"""The fields of a request that the proxy does not act on: those that it refuses, and those that it lets pass."""

from tim_plugin.proxy.errors import unsupported, warn_once

_BIASED = "It would make the engine sample from a distribution that differs from the one the trainer scores"
_GRAMMAR = "Use response_format or tool_choice, whose forced tokens are marked"
_PROMPT = "The prompt is the chat template's, with the tokens that were sampled"
_TEXT = "A reply's text is its tokens, up to the stop"
_HOSTED = "The proxy serves only the model, without the provider's hosted features"
# For each reason, the fields and the values at which each does nothing. They are OpenAI's, Anthropic's, and the
# sampling options of vLLM and SGLang.
_NEUTRAL: dict[str, dict[str, tuple[object, ...]]] = {
    _BIASED: {
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "min_new_tokens"), (0,)),
        **dict.fromkeys(("repetition_penalty", "length_penalty", "best_of", "beam_width"), (1,)),
        **dict.fromkeys(("use_beam_search", "ignore_eos", "watermark", "watermarking"), (False,)),
        **dict.fromkeys(("logit_bias", "custom_params", "vllm_xargs", "extra_args", "sampling_params"), ({},)),
        **dict.fromkeys(("bad_words", "logits_processors"), ([],)),
        **dict.fromkeys(("allowed_token_ids", "custom_logit_processor", "repetition_detection"), ()),
        **dict.fromkeys(("lora_path", "trace_decode_token_ids"), ()),
    },
    _GRAMMAR: dict.fromkeys(
        (
            *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "guided_decoding"),
            *("structured_outputs", "structural_tag", "json_schema", "regex", "ebnf", "functions", "function_call"),
        ),
        (),
    ),
    _PROMPT: {
        **dict.fromkeys(("chat_template", "documents", "truncate_prompt_tokens", "input_ids", "prompt_embeds"), ()),
        **dict.fromkeys(("continue_final_message", "echo"), (False,)),
        "add_generation_prompt": (True,),
        "suffix": ("",),
        "truncation": ("disabled",),
    },
    _TEXT: {
        **dict.fromkeys(("stop_token_ids", "stop_regex"), ([],)),
        **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "skip_special_tokens"), (False,)),
        "spaces_between_special_tokens": (False,),
        "detokenize": (True,),
    },
    "Only the log-probs at sampled tokens are known": dict.fromkeys(
        ("prompt_logprobs", "logprob_token_ids", "prompt_logprob_token_ids"), ()
    ),
    "Use max_tokens, seed and stop": dict.fromkeys(("max_new_tokens", "sampling_seed"), ()),
    "Only text is served": {"modalities": (["text"],), "audio": ()},
    _HOSTED: {
        **dict.fromkeys(("web_search_options", "conversation", "prompt", "container", "compaction"), ()),
        "mcp_servers": ([],),
        "background": (False,),
    },
}
REFUSED = {name: (values, reason) for reason, fields in _NEUTRAL.items() for name, values in fields.items()}
# Labels, billing and hints for a cache, with no bearing on a reply.
_HARMLESS = {
    *("user", "metadata", "safety_identifier", "store", "service_tier", "inference_geo", "request_id", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_salt"),
    *("prediction", "include", "stream_options", "max_tool_calls", "client_metadata"),
}


def check_other(name: str, value: object) -> None:
    """This is called for a field that a protocol's request does not have."""
    if name in REFUSED:
        neutral, reason = REFUSED[name]
        if value not in neutral:
            raise unsupported(name, reason)
    elif name not in _HARMLESS:
        warn_once(name[:100], f"A request has the field {name[:100]!r}, which the proxy does not know. It is ignored.")
