"""Registers a `LogitsProcessor` after the plugin has loaded, as vllm-ascend does, and checks each kind's logits.

Then gives one a quantised head.
"""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from tim_adapters.vllm import CONFIG_KEY, register
from tim_plugin import TimError

register()
register()


class OfHardware(LogitsProcessor):
    def _get_logits(self, hidden_states, lm_head, embedding_bias):
        return hidden_states @ lm_head.weight.T


class CallsParent(OfHardware):
    def forward(self, lm_head, hidden_states):
        return super().forward(lm_head, hidden_states)


class StandsAlone(OfHardware):
    def forward(self, lm_head, hidden_states):
        return self._get_logits(hidden_states, lm_head, None)


CustomOp.register_oot(_decorated_op_cls=OfHardware, name="LogitsProcessor")
with set_current_vllm_config(VllmConfig(additional_config={CONFIG_KEY: {"temperature": 0.5}})):
    processors = [kind(8) for kind in (LogitsProcessor, CallsParent, StandsAlone)]
assert type(processors[0]) is OfHardware
head = SimpleNamespace(weight=torch.randn(8, 4))
hidden = torch.randn(3, 4)
for processor in processors:
    torch.testing.assert_close(processor(head, hidden), hidden @ head.weight.T / 0.5)


def with_float32_head(**keys):
    with set_current_vllm_config(VllmConfig(additional_config={CONFIG_KEY: {"fp32_lm_head": True, **keys}})):
        return LogitsProcessor(8)


head.quant_method = type("GPTQLinearMethod", (), {})()
torch.testing.assert_close(with_float32_head(head_is_optional=True)(head, hidden), hidden @ head.weight.T)
with pytest.raises(TimError, match="needs a plain output head in vLLM"):
    with_float32_head()(head, hidden)
