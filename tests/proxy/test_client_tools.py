"""Each type of tool that a client runs by itself is offered to the model, and its call comes back as that type."""

import anthropic
import openai
import pytest

from tests.proxy.scripted import Engine, assert_trained_as_sampled, proxy
from tests.proxy.styles import SCHEMA
from tests.proxy.test_protocols import ASKED, MODEL, Served

REPEAT = {"type": "function", "name": "repeat", "parameters": SCHEMA, "strict": False}
GRAMMAR = {"syntax": "regex", "definition": "[a-z]+ owls"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": {"type": "grammar", **GRAMMAR}}
FILES = {"type": "namespace", "name": "files", "description": "Of the task.", "tools": [REPEAT, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": SCHEMA}
EXITED = {"stdout": "RESULT", "stderr": "oops", "outcome": {"type": "exit", "exit_code": 3}}
# The tools; the model's call; fields of the item that the client gets; those of its result; what the model then sees.
RESPONSES = {
    "custom": (
        [PATCH],
        ("patch", {"input": "two\nowls", "stray": 1}),
        {"type": "custom_tool_call", "name": "patch", "input": "two\nowls"},
        {"type": "custom_tool_call_output", "output": [{"type": "input_text", "text": "RESULT"}]},
        "RESULT",
    ),
    "custom in a namespace": (
        [FILES],
        ("patch", {"input": "x"}),
        {"type": "custom_tool_call", "name": "patch", "namespace": "files", "input": "x"},
        {"type": "custom_tool_call_output", "output": "RESULT"},
        "RESULT",
    ),
    "a name that is taken": (
        [FILES, REPEAT, {"type": "web_search"}],
        ("files__repeat", {"times": 2}),
        {"type": "function_call", "name": "repeat", "namespace": "files", "arguments": '{"times":2}'},
        {"type": "function_call_output", "output": "RESULT"},
        "RESULT",
    ),
    "shell": (
        [{"type": "shell", "environment": {"type": "local"}}],
        ("shell", {"commands": ["ls"]}),
        {"type": "shell_call", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "output": [EXITED]},
        "RESULT\nstderr: oops\nexit code: 3",
    ),
    "local shell": (
        [{"type": "local_shell"}],
        ("local_shell", {"command": ["ls"]}),
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
        {"type": "local_shell_call_output", "output": "RESULT"},
        "RESULT",
    ),
    "apply_patch": (
        [{"type": "apply_patch"}],
        ("apply_patch", {"type": "create_file", "path": "a"}),
        {"type": "apply_patch_call", "operation": {"type": "create_file", "path": "a", "diff": ""}},
        {"type": "apply_patch_call_output", "status": "failed", "output": "RESULT"},
        "The patch failed.\nRESULT",
    ),
    "tool search": (
        [SEARCH],
        ("tool_search", {"text": "edit"}),
        {"type": "tool_search_call", "execution": "client", "arguments": {"text": "edit"}},
        {"type": "tool_search_output", "execution": "client", "tools": []},
        "No tool was found.",
    ),
}


@pytest.fixture(scope="module")
def running():
    with proxy(MODEL.tokenizer, engine := Engine(), key="secret", context_length=1 << 14) as url:
        yield Served(url, engine)


@pytest.fixture
def served(running):
    yield running
    running.end()


def call(served, name, arguments):
    served.say(f"<think>\nhm\n</think>\n\n{MODEL.call(arguments, name)}")


def assert_one_trajectory(served):
    records = served.records()
    assert len(records) == 1
    assert_trained_as_sampled(records, served.engine)


def respond(served, stream=False, **fields):
    if not stream:
        return served.openai.responses.create(model="any", **fields)
    events = list(served.openai.responses.create(model="any", stream=True, **fields))
    response = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert deltas == [item.input for item in response.output if item.type == "custom_tool_call"]
    return response


@pytest.mark.parametrize("history", ["items", "streamed items", "previous_response_id", "references"])
@pytest.mark.parametrize("kind", RESPONSES)
def test_responses(served, kind, history):
    tools, (name, arguments), fields, result, seen = RESPONSES[kind]
    call(served, name, arguments)
    first = respond(served, "streamed" in history, input=ASKED, tools=tools)
    assert f'"name": "{name}"' in served.prompt
    item = first.output[-1]
    assert fields.items() <= item.to_dict().items()
    result = result | {"call_id": item.call_id}
    served.say("Done.")
    if history == "previous_response_id":
        respond(served, input=[result], tools=tools, previous_response_id=first.id)
    elif history == "references":
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        respond(served, input=[*ASKED, *references, result], tools=tools)
    else:  # with a null for each field that it lacks
        respond(served, input=[*ASKED, *(item.model_dump() for item in first.output), result], tools=tools)
    assert f"<tool_response>{seen}</tool_response>" in served.prompt
    assert_one_trajectory(served)


LATE = {
    "additional_tools": [{"type": "additional_tools", "role": "developer", "tools": [FILES]}],
    "definition": [{"type": "configuration_update", "tools": {"add": [{"definition": FILES}]}}],
    "reference": [
        {"type": "configuration_update", "tools": {"replace": [{"reference": {"type": "namespace", "name": "files"}}]}}
    ],
    "search": [],
}


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("way", LATE)
def test_a_tool_that_comes_after_a_reply_extends_the_trajectory(served, way, by_id):
    tools = [SEARCH, FILES | {"tools": [PATCH | {"defer_loading": True}]}]
    items, previous = [], None

    def turn(name, arguments, *new):
        nonlocal previous
        call(served, name, arguments)
        items.extend(new)
        response = respond(served, tools=tools, input=list(new) if by_id else items, previous_response_id=previous)
        previous = response.id if by_id else None
        items.extend(response.output)
        return response.output[-1]

    search = turn("tool_search", {}, *ASKED)
    assert "Edits." not in served.prompt
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [] if LATE[way] else [FILES]}
    first = turn("patch", {"input": "a"}, found, *LATE[way])
    assert served.prompt.count(GRAMMAR["definition"]) == 1
    assert ("no longer call these tools: tool_search" in served.prompt) == (way == "reference")
    second = turn("patch", {"input": "b"}, {"type": "custom_tool_call_output", "call_id": first.call_id, "output": ""})
    assert [(item.type, item.namespace) for item in (first, second)] == [("custom_tool_call", "files")] * 2
    assert_one_trajectory(served)


def test_tools_before_any_reply_and_those_behind_a_hosted_search_are_the_template_s_to_list(served):
    served.say("Yes.", "Yes.")
    respond(served, input=[*LATE["additional_tools"], *ASKED])
    listed = served.prompt
    deferred = FILES | {"tools": [tool | {"defer_loading": True} for tool in FILES["tools"]]}
    respond(served, input=ASKED, tools=[{"type": "tool_search"}, deferred])
    assert listed == served.prompt
    assert "Edits." in listed.partition("<|im_end|>")[0]


def test_items_that_are_only_text_or_settings(served):
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "count"}]
    served.say("Yes.")
    items = [
        {"type": "current_time_reminder", "id": "t", "current_time": "2020-01-01T00:00:00Z"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]},
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts},
        {"type": "configuration_update", "reasoning": {"effort": "none"}},
    ]
    respond(served, input=items)
    for text in ("2020-01-01T00:00:00Z", "I cannot.", "Task:\ncount", "<think>\n\n</think>"):
        assert text in served.prompt


def test_a_custom_tool_can_be_demanded_and_a_call_with_no_input_stays_text(served):
    served.say(MODEL.call({"code": "x"}, "patch"), "No.", MODEL.call({"input": "x"}, "patch"))
    assert respond(served, input=ASKED, tools=[PATCH]).output[-1].type == "message"
    demanded = respond(served, input=ASKED, tools=[REPEAT, PATCH], tool_choice={"type": "custom", "name": "patch"})
    assert demanded.output[-1].input == "x"


def test_what_only_the_maker_can_run_or_what_is_malformed_is_refused_by_name(served):
    update = {"type": "configuration_update", "tools": {"remove": [{"type": "function", "name": "missing"}]}}
    refused = {
        "'code_interpreter'": {"tools": [REPEAT, {"type": "code_interpreter"}]},
        "'computer'": {"tools": [{"type": "computer"}]},
        "'shell'": {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
        r"tools\[0\].tools\[0\] needs a name": {"tools": [FILES | {"tools": [{"type": "custom"}]}]},
        "has to be a function or a custom tool": {"tools": [FILES | {"tools": [FILES]}]},
        r"tools\[0\]: format": {"tools": [PATCH | {"format": "lark"}]},
        "'missing', which is not defined": {"input": [*ASKED, update]},
        "outcome: Field required": {"input": [{"type": "shell_call_output", "call_id": "a", "output": [{}]}]},
        "'compaction'": {"input": [{"type": "compaction", "encrypted_content": "x"}]},
    }
    for message, fields in refused.items():
        with pytest.raises(openai.BadRequestError, match=message):
            respond(served, **{"input": ASKED} | fields)
    assert not served.engine.queries


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["custom", "function_call"])
def test_chat_completions(served, kind, stream):
    client = openai.OpenAI(
        base_url=served.openai.base_url, api_key=served.openai.api_key, http_client=served.openai._client
    )
    custom = {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}
    offered = {"tools": [custom]} if kind == "custom" else {"functions": [{"name": "patch", "parameters": SCHEMA}]}

    def create(messages):
        answer = client.chat.completions.create(model="any", messages=messages, stream=stream, **offered)
        if not stream:
            return answer.choices[0].message.to_dict(), answer.choices[0].finish_reason
        choices = [chunk.choices[0] for chunk in answer]
        return {key: value for choice in choices for key, value in choice.delta.to_dict().items()}, choices[
            -1
        ].finish_reason

    call(served, "patch", {"input": "x", "stray": 1})
    message, finish = create(ASKED)
    if kind == "custom":
        (item,) = message["tool_calls"]
        assert (finish, item["type"], item["custom"]) == ("tool_calls", "custom", {"name": "patch", "input": "x"})
        assert GRAMMAR["definition"] in served.prompt
        result = {"role": "tool", "tool_call_id": item["id"]}
    else:
        assert (finish, message[kind]) == (kind, {"name": "patch", "arguments": '{"input":"x","stray":1}'})
        result = {"role": "function", "name": "patch"}
    served.say("Done.")
    create([*ASKED, message, result | {"content": "RESULT"}])
    assert "<tool_response>RESULT" in served.prompt
    assert_one_trajectory(served)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "kind, name, arguments",
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "a"}),
        ("text_editor_20250728", "str_replace_based_edit_tool", {"command": "insert", "insert_text": "x"}),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
        ("wait_20261101", "wait", {"timeout_seconds": 3}),
    ],
)
def test_anthropic_s_predefined_tools(served, kind, name, arguments, stream):
    options = {"model": "any", "max_tokens": 999, "tools": [{"type": kind, "name": name}]}
    call(served, name, arguments)
    if stream:
        with served.anthropic.beta.messages.stream(messages=ASKED, **options) as events:
            first = events.get_final_message()
    else:
        first = served.anthropic.beta.messages.create(messages=ASKED, **options)
    for key in (name, *arguments):
        assert f'"{key}"' in served.prompt
    use = first.content[-1]
    assert (use.type, use.name, use.input) == ("tool_use", name, arguments)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "RESULT"}]}
    served.say("Done.")
    served.anthropic.beta.messages.create(messages=[*ASKED, first.to_param(), result], **options)
    assert_one_trajectory(served)


@pytest.mark.parametrize("in_thread", [False, True])
def test_anthropic_s_tools_that_are_found_added_and_removed(served, in_thread):
    tools = [{"name": "search", "input_schema": SCHEMA}]
    tools.append({"name": "found", "description": "Hidden.", "input_schema": SCHEMA, "defer_loading": True})
    options = {"model": "any", "max_tokens": 999, "tools": tools}
    messages, thread = [], {"type": "create"}

    def turn(name, *new):
        nonlocal thread
        call(served, name, {})
        messages.extend(new)
        sent = {"messages": list(new), "thread": thread} if in_thread else {"messages": messages}
        reply = served.anthropic.beta.messages.create(**sent, **options)
        thread = {"type": "continue", "previous_message_id": reply.id}
        messages.append(reply.to_param())
        return {"type": "tool_result", "tool_use_id": reply.content[-1].id}

    result = turn("search", *ASKED)
    assert "Hidden." not in served.prompt
    found = result | {"content": [{"type": "tool_reference", "tool_name": "found"}]}
    result = turn("found", {"role": "user", "content": [found]})
    bash = {"type": "tool_definition", "definition": {"type": "bash_20250124", "name": "bash"}}
    changes = [{"type": "tool_addition", "tool": bash}]
    changes.append({"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}})
    result = turn("bash", {"role": "user", "content": [result]}, {"role": "system", "content": changes})
    turn("bash", {"role": "user", "content": [result | {"status": "running"}]})
    for text in ("Hidden.", '"name":"bash"', "no longer call these tools: search", "still running"):
        assert served.prompt.count(text) == 1
    assert_one_trajectory(served)


def test_anthropic_s_documents_search_results_and_system_messages_that_are_cleared(served):
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "owls"},
    }
    found = {"type": "search_result", "title": "Birds", "source": "a.txt", "content": [{"type": "text", "text": "two"}]}
    messages = [*ASKED, {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    served.say("Yes.", "No.")
    first = served.anthropic.beta.messages.create(model="any", max_tokens=99, messages=messages)
    assert "Hurry." in served.prompt
    messages += [first.to_param(), {"role": "user", "content": [document, found]}]
    served.anthropic.beta.messages.create(model="any", max_tokens=99, messages=messages)
    assert "Hurry." not in served.prompt
    assert "Notes\nowls\nBirds\na.txt\ntwo" in served.prompt
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="unless it is plain text"):
        served.anthropic.messages.create(model="any", max_tokens=99, messages=[{"role": "user", "content": [pdf]}])
