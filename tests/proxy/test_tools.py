import copy

import pytest

from tests.proxy.scripted import Talk
from tests.proxy.styles import OFFLINE, SCHEMA, TOOLS, style
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat.tools import Tools
from tim_plugin.proxy.errors import ApiError


class tools:
    def __init__(self, name, listed=TOOLS):
        self._tools = Tools(listed, Template(style(name).tokenizer))

    def read(self, text):
        """Where the calls start, and each one's name and arguments."""
        sections = self._tools.read(text)
        return sections[0].start if sections else len(text), [call[:2] for each in sections for call in each.calls]


@pytest.mark.parametrize("name", OFFLINE)
def test_several_calls_keep_their_order_types_and_whitespace(name):
    calls = [{"text": " 12\n{日本}", "times": 12}, {"text": "7"}, {}]
    start, read = tools(name).read("\n".join(map(style(name).call, calls)))
    assert (start, read) == (0, [("repeat", arguments) for arguments in calls])


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "repeat", "arguments": {"text": ',
        '{"name": 3}',
        "[1]",
        '{"name": "repeat", "arguments": [1]}',
        '{"name": "repeat", "arguments": {"times": NaN}}',
        '{"name": "repeat", "arguments": {"text": "\\ud800"}}',
        "[" * 5000,
    ],
)
def test_a_malformed_call_stays_text(call):
    text = f"Well <tool_call>{call}</tool_call>"
    assert tools("chatml").read(text) == (len(text), [])


@pytest.mark.parametrize("end", ["<function=rep", "<function=repeat>", "<parameter=times>\n1", "<parameter=text>\na"])
def test_a_call_in_tags_that_is_cut_short_stays_text(end):
    whole = style("tags").call({"times": 12, "text": "a b"})
    text = whole[: whole.index(end) + len(end)]
    assert tools("tags").read(text) == (len(text), [])


@pytest.mark.parametrize("stop", ["</function>", "</tool_call>"])
def test_a_stop_string_may_take_the_closing_tags_of_a_call(stop):
    text = style("tags").call({"times": 12}).partition(stop)[0]
    assert tools("tags").read(text) == (0, [("repeat", {"times": 12})])


@pytest.mark.parametrize(
    "schema, value",
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "123"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, None),
        ({"type": ["string", "null"]}, '{"a": 1}'),
        ({"type": ["string", "number"]}, 7),
        ({"type": "boolean"}, False),
        ({"type": "string"}, "False"),
        ({"anyOf": 3}, 7),
    ],
)
def test_an_argument_in_tags_gets_the_type_that_its_schema_allows(schema, value):
    listed = [{"function": {"name": "repeat", "parameters": {"properties": {"text": schema}}}}]
    assert tools("tags", listed).read(style("tags").call({"text": value}))[1] == [("repeat", {"text": value})]


def test_an_answer_in_json_is_no_call_where_calls_are_bare_json():
    assert tools("llama").read('{"name": "Ada", "parameters": {}}')[1] == []


def test_a_call_that_breaks_a_strict_schema_stays_text():
    def strict(schema):
        return tools("chatml", [{"function": {"name": "repeat", "parameters": schema, "strict": True}}])

    call = style("chatml").call
    assert strict(SCHEMA).read(call({"times": 2}))[1] and not strict(SCHEMA).read(call({"times": "two"}))[1]
    with pytest.raises(ApiError, match="cannot be checked"):
        strict({"$ref": "#/missing"}).read(call({}))


def edited(old, new):
    tokenizer = copy.deepcopy(style("chatml").tokenizer)
    tokenizer.chat_template = tokenizer.chat_template.replace(old, new)
    return Talk(tokenizer)


@pytest.mark.parametrize(
    "old, new", [("{{ tools | tojson }}", ""), ("'arguments': call.function.arguments", "'arguments': {}")]
)
def test_tools_are_refused_where_the_template_hides_them_or_garbles_calls(old, new):
    with pytest.raises(ApiError, match="tools cannot be honoured"):
        edited(old, new).ask([{"role": "user", "content": "repeat"}], "a", tools=TOOLS)


def test_a_system_message_may_list_the_tools_where_the_template_does_not():
    messages = [{"role": "system", "content": "You can call repeat."}, {"role": "user", "content": "a"}]
    assert edited("{{ tools | tojson }}", "").ask(messages, style("chatml").call({}), tools=TOOLS)["tool_calls"]
