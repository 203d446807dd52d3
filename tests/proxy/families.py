"""Small templates that write calls as well-known families do. benchmarks/templates.py tries the published ones."""

import functools

from tests.fixtures.proxy.templates import stand_in
from tests.proxy.scripted import Talk
from tim_plugin.proxy.chat.rehearsal import load_template

_EACH = "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
_PAIRS = "{% for key, value in f.arguments.items() %}"
_VALUE = "{{ value if value is string else value | tojson }}"


def _turns(call, before="", after="", result="{{ m.content }}"):
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}{% for m in messages %}"
        "<|im_start|>{{ m.role + '\n' }}{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}" + before + _EACH + call + "{% endfor %}" + after + "{% endif %}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


TEMPLATES = {
    "hermes": _turns("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "qwen3-coder": _turns(
        "<tool_call>\n<function={{ f.name }}>\n" + _PAIRS + "<parameter={{ key }}>\n" + _VALUE + "\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>"
    ),
    "deepseek-3.2": _turns(
        '<invoke name="{{ f.name }}">\n' + _PAIRS + '<parameter name="{{ key }}" '
        'string="{{ (value is string) | tojson }}">' + _VALUE + "</parameter>\n{% endfor %}</invoke>\n",
        "<calls>\n",
        "</calls>",
    ),
    # The id holds the name, and a result is labelled with it.
    "kimi": _turns(
        "<|call_begin|>{{ call.id }}<|arguments|>{{ f.arguments | tojson }}<|call_end|>",
        "<|calls_begin|>",
        "<|calls_end|>",
        "Return of {{ m.tool_call_id }}: {{ m.content }}",
    ),
    "mistral": _turns(
        "{{ raise_exception('An id has nine signs') if call.id | length != 9 }}"
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}",
        result="Return of {{ m.tool_call_id }}: {{ m.content }}",
    ),
    "python": _turns(
        "{{ f.name }}(" + _PAIRS + "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})"
        "{{ ', ' if not loop.last }}",
        "<|calls_begin|>[",
        "]<|calls_end|>",
    ),
    "gemma": _turns(
        "<|tool_call>call:{{ f.name }}{{ '{' }}" + _PAIRS + "{{ key }}:"
        "{{ '<|\"|>' + value + '<|\"|>' if value is string else value | tojson }}{{ ',' if not loop.last }}"
        "{% endfor %}}<tool_call|>"
    ),
    # No token ends a turn but the next one's marker.
    "glm": (
        "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{{ {'user': '<|user|>', 'tool': '<|observation|>', 'assistant': '<|assistant|>'}[m.role] + m.content }}"
        + _EACH
        + "<tool_call>{{ f.name }}"
        + _PAIRS
        + "<arg_key>{{ key }}</arg_key><arg_value>"
        + _VALUE
        + "</arg_value>{% endfor %}</tool_call>{% endfor %}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    ),
    "harmony": (
        "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
        "{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
        "{% if m.thinking and (m.tool_calls or loop.last) %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}{% if m.tool_calls %}"
        "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
        "<|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}"
        "{% endif %}{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
}
_TYPES = {"query": "string", "limit": "integer", "exact": "boolean", "tags": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in _TYPES.items()}, "required": [*_TYPES]}
FIND = [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}]
OWLS = {"query": "owls", "limit": 3, "exact": True, "tags": ["a"]}


@functools.cache
def _loaded(name):
    tokenizer, stop_ids = stand_in(TEMPLATES[name])
    return tokenizer, load_template(tokenizer, stop_ids)[0]


def family(name, **settings):
    return Talk(*_loaded(name), **settings)


def spelled(talk, *calls):
    """As the template writes calls of `find` with these arguments."""
    template = talk.session.template
    return template.trials.spell(template.tool_style.writer, [("find", arguments) for arguments in calls])
