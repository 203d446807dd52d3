"""Small tokenizers, with chat templates in the manner of well-known model families."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_WORDS = "the answer is ab abc Observation: STOPPED result sum of numbers naïve café 日本語 🙂 1234 42"
WORDS = _WORDS.split()
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "times": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "repeat", "description": "Repeats text.", "parameters": SCHEMA}}]

# Reasoning is shown only after the last user message.
_CHATML = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% set seen = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}{{ '\n' }}"
    "{% if m.reasoning_content and loop.index > seen.user %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}{{ m.content }}{% endif %}"
    "{% for call in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_JSON_CALL = (
    "<tool_call>\n{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}\n</tool_call>"
)
_TAG_CALL = (
    "<tool_call>\n<function={{ call.function.name }}>\n{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
# Content is trimmed, and a call is bare JSON, one to a message.
_LLAMA = (
    "<|begin_of_text|>{% if tools %}<|start_header_id|>system<|end_header_id|>\n\n{{ tools | tojson }}<|eot_id|>"
    "{% endif %}{% for m in messages %}<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}"
    "<|end_header_id|>\n\n{% if m.tool_calls %}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
    "{{ {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments} | tojson }}"
    "{% else %}{{ m.content | trim }}{% endif %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
# The prompt opens the reasoning, history never shows it, arguments have to be text, and calls mark the next result.
_DEEPSEEK = (
    "<|bos|>{% if tools %}{{ tools | tojson }}{% endif %}{% set seen = namespace(call=false) %}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content }}{% elif m.role == 'user' %}<|User|>{{ m.content }}"
    "{% elif m.role == 'tool' %}{{ 'Results:' if seen.call }}{% set seen.call = false %}"
    "<|output|>{{ m.content }}<|/output|>"
    "{% else %}{% if loop.first or loop.previtem.role != 'tool' %}<|Assistant|>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}{% if m.tool_calls %}<|calls|>{% for call in m.tool_calls %}"
    "{{ '<|call|>function<|sep|>' + call.function.name + '\n```json\n' + call.function.arguments + '\n```<|/call|>' }}"
    "{% endfor %}<|/calls|>{% set seen.call = true %}{% endif %}<|eos|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{% if messages[-1].role != 'tool' %}<|Assistant|>{% endif %}<think>\n{% endif %}"
)


@dataclass(frozen=True)
class Style:
    """`call` spells a call as such a model would. `think` starts its reasoning, if it has any."""

    tokenizer: PreTrainedTokenizerFast
    call: Callable[..., str]
    think: str | None = None


def _tokenizer(template, special, plain=(), sentencepiece=False):
    """The first special token ends a turn."""
    backend, texts = Tokenizer(models.BPE()), [" ".join(WORDS[:-4]), "\n\nthe STOPPED", json.dumps(TOOLS)] * 3
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=200, show_progress=False))
        model = json.loads(backend.to_str())["model"]
        vocabulary = [*model["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
        ids = {token: index for index, token in enumerate(vocabulary)}
        backend.model = models.BPE(ids, list(map(tuple, model["merges"])), byte_fallback=True)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(special)
    backend.add_tokens(list(plain))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[0], chat_template=template)


def _json(arguments, name="repeat", key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def _tags(arguments, name="repeat"):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"


def _fenced(arguments, name="repeat"):
    text = json.dumps(arguments, ensure_ascii=False)
    return f"<|calls|><|call|>function<|sep|>{name}\n```json\n{text}\n```<|/call|><|/calls|>"


@functools.cache
def style(name):
    if name == "granite":
        return Style(AutoTokenizer.from_pretrained(GRANITE), lambda *call: f"<|tool_call|>[{_json(*call)}]")
    if name in ("llama", "sentencepiece"):
        special = ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
        tokenizer = _tokenizer(_LLAMA, special, sentencepiece=name != "llama")
        return Style(tokenizer, functools.partial(_json, key="parameters"))
    if name == "deepseek":
        plain = ["<|User|>", "<|Assistant|>", "<|calls|>", "<|/calls|>", "<|call|>", "<|/call|>", "<|sep|>"]
        return Style(_tokenizer(_DEEPSEEK, ["<|eos|>", "<|bos|>", "<|output|>", "<|/output|>"], plain), _fenced, "")
    template = _CHATML.replace("CALL", _TAG_CALL if name == "tags" else _JSON_CALL)
    tokenizer = _tokenizer(template, ["<|im_end|>", "<|im_start|>"], ["<think>", "</think>", "<tool_call>"])
    call = _tags if name == "tags" else lambda *call: f"<tool_call>\n{_json(*call)}\n</tool_call>"
    return Style(tokenizer, call, "<think>\n")


OFFLINE = ("chatml", "tags", "llama", "sentencepiece", "deepseek")
