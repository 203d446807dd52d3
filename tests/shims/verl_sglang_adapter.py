"""For a MoE, PEFT keeps `target_parameters` as a set, which veRL fails to send to SGLang as JSON."""


def install(utils):
    if original := getattr(utils, "normalize_peft_config_for_sglang", None):
        utils.normalize_peft_config_for_sglang = lambda config: {
            key: sorted(value) if isinstance(value, set) else value for key, value in original(config).items()
        }
