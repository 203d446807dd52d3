import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tim_plugin import TimError
from tim_plugin.cli.probe import encode_prompt
from tim_plugin.cli.prompts import read_prompts

CHAT = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
RECORDS = [
    {"id": 1, "prompt": "two\nlines"},
    {"messages": [*CHAT, {"role": "assistant", "content": "the answer"}]},
    {"prompt": CHAT, "question": "other"},
    {"question": "why?", "answer": "so"},
    "a string",
    [5, 6],
    CHAT,
]
LINES = "\r\n\r\n".join(map(json.dumps, RECORDS))


def read(folder, name, text):
    (folder / name).write_text(text, "utf-8-sig")
    return list(read_prompts(folder / name))


@pytest.mark.parametrize(
    ("name", "text"), [("p.jsonl", LINES), ("p", LINES), ("p.json", json.dumps(RECORDS, indent=1))], ids=range(3)
)
def test_json_gives_its_prompts_and_not_its_own_text(tmp_path, name, text):
    assert read(tmp_path, name, text) == ["two\nlines", CHAT, CHAT, "why?", "a string", [5, 6], CHAT]


def test_text_stays_text_where_a_line_happens_to_be_json(tmp_path):
    lines = ['"To be"', "Who said so?", '{"fix": "this"}', "12"]
    assert read(tmp_path, "p.txt", "\n".join([*lines, "[5, 6]"])) == [*lines, [5, 6]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', "line 2 is not JSON"),
        ('{"query": "a"}', r"line 2 has the keys \['query'\]; expected one of prompt"),
        ('{"prompt": 7}', "line 2: prompt is 7; expected text"),
        ('{"prompt": null}', "line 2: prompt is None"),
        ('{"prompt": ""}', "line 2: prompt is ''"),
        ('{"messages": [{"from": "human"}]}', "line 2: messages is .*a role and content"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(TimError, match=message):
        read(tmp_path, "p.jsonl", '{"prompt": "a"}\n' + line)


def test_a_mistake_in_one_json_list_is_placed_at_its_line(tmp_path):
    with pytest.raises(TimError, match="line 3 is not JSON"):
        read(tmp_path, "p.json", '[\n"a",\n"b" "c"\n]')


def test_messages_go_through_the_chat_template_and_need_one():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["system", "user", "a", "b"])}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    with pytest.raises(TimError, match="chat template cannot encode"):
        encode_prompt(tokenizer, CHAT)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    assert [encode_prompt(tokenizer, each) for each in (CHAT, "b", [9])] == [[0, 2, 1, 3], [1, 3], [9]]
