"""Images in the three protocols, with a real processor and a scripted engine."""

import asyncio
import base64
import gc
import io
import json
import tracemalloc

import anthropic
import httpx
import numpy as np
import openai
import pytest
from PIL import Image
from transformers import Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.engines import tiny_vlm
from tests.engines.programs.looking_agent import TOOLS, data_url, picture
from tests.proxy.scripted import Engine, Talk, assert_trained_as_sampled, proxy
from tim_adapters.verl import tiles
from tim_plugin.data.images import from_base64, identify, open_image
from tim_plugin.proxy import limits
from tim_plugin.proxy.chat import vision
from tim_plugin.proxy.errors import ApiError

TOKENIZER = tiny_vlm.make_tokenizer()
TOKENIZER.add_special_tokens({"additional_special_tokens": ["<global-img>", "<fake_token_around_image>", "<image>"]})
TOKENIZER.chat_template = tiny_vlm.TEMPLATE.replace("<|vision_start|><|{{ part.type }}_pad|><|vision_end|>", "<image>")
TILES = Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
PROCESSOR = Idefics3Processor(TILES, TOKENIZER, image_seq_len=3)
RED, BLUE, GREEN = picture("red", 0), picture("blue", 0), picture("green", 2, side=12)
CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'


def part(image):
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else data_url(image)}}


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def file_url(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def digests(images):
    return [identify(image).digest for image in images]


@pytest.fixture
def talk():
    talk = Talk(TOKENIZER, context_length=1 << 16)
    talk.session.template.take_images(PROCESSOR, {})
    return talk


def chat(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    messages = [user("Is", part(RED), "it?")]
    messages.append(client.chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0].message)
    messages.append({"role": "tool", "tool_call_id": messages[-1].tool_calls[0].id, "content": [part(GREEN)]})
    client.chat.completions.create(model="m", messages=messages, tools=TOOLS)


def responses(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    red, green = ({"type": "input_image", "image_url": data_url(image)} for image in (RED, GREEN))
    content = [{"type": "input_text", "text": "Is"}, red, {"type": "input_text", "text": "it?"}]
    first = client.responses.create(model="m", input=[{"role": "user", "content": content}], tools=tools)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": [green]}
    client.responses.create(model="m", input=[result], tools=tools, previous_response_id=first.id)


def messages_api(url):
    client = anthropic.Anthropic(base_url=url, api_key="none")
    options = {"model": "m", "max_tokens": 99, "tools": [{"name": "look", "input_schema": {"type": "object"}}]}
    sources = ({"type": "base64", "media_type": "image/png", "data": data_url(i).split(",")[1]} for i in (RED, GREEN))
    red, green = ({"type": "image", "source": source} for source in sources)
    messages = [user("Is", red, "it?")]
    reply = client.messages.create(messages=messages, **options).content
    result = {"type": "tool_result", "tool_use_id": reply[-1].id, "content": [green]}
    client.messages.create(messages=[*messages, {"role": "assistant", "content": reply}, user(result)], **options)


@pytest.mark.parametrize("converse", [chat, responses, messages_api])
def test_a_user_s_image_and_a_tool_s_become_the_processor_s_own_tokens(converse):
    engine = Engine()
    engine.say(TOKENIZER, CALL)
    engine.say(TOKENIZER, "green")
    with proxy(TOKENIZER, engine, processor=PROCESSOR) as url:
        converse(f"{url}/sessions/one")
        (record,) = httpx.get(f"{url}/sessions/one/trajectories").json()
    own = [
        user("Is", {"type": "image"}, "it?"),
        {"role": "assistant", "content": CALL},
        {"role": "tool", "content": [{"type": "image"}]},
    ]
    text = TOKENIZER.apply_chat_template(own, TOOLS, tokenize=False, add_generation_prompt=True)
    expected = PROCESSOR(text=[text], images=[RED, GREEN])["input_ids"][0]
    assert TOKENIZER.decode(engine.queries[1].prompt_ids) == TOKENIZER.decode(expected)
    assert engine.queries[1].prompt_ids.count(PROCESSOR.image_token_id) == expected.count(PROCESSOR.image_token_id)
    assert_trained_as_sampled([record], engine)
    assert [len(query.images) for query in engine.queries] == [1, 2]
    assert record["images"] == digests([RED, GREEN])
    assert digests(open_image(from_base64(file)) for file in record["image_data"].values()) == record["images"]


def test_another_image_with_the_same_tokens_forks_the_trajectory_and_shares_no_routes(talk):
    reply = talk.ask([user(part(RED))], "red")
    talk.ask([user(part(BLUE)), reply, user("Sure?")], "no")
    first, second = talk.session.turns
    assert second.pieces[: len(first.pieces)] == first.pieces
    assert [sum(trajectory.mask) for trajectory in talk.session.trajectories()] == [4, 3]
    assert talk.engine.queries[1].routes_from == 0


def test_text_that_spells_a_placeholder_stays_text(talk):
    talk.ask([user(part(RED))], "red")
    count = talk.prompt.count(PROCESSOR.image_token_id)
    talk.ask([user("<image>", part(RED))], "red")
    assert talk.prompt.count(PROCESSOR.image_token_id) == count


def test_each_screenshot_is_processed_and_held_once(talk, monkeypatch):
    opened = []
    monkeypatch.setattr(vision, "open_image", lambda file: opened.append(len(file)) or open_image(file))
    urls = [data_url(picture("red", 3 * turn, side=96)) for turn in range(30)]
    messages = []
    tracemalloc.start()
    for url in urls:
        messages.append(user(part(url)))
        messages.append(talk.ask(messages, "ok"))
        talk.engine.queries.clear()
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(opened) == len(urls)
    assert held < 2 * sum(opened)
    assert len(talk.session.trajectories()) == 1


def test_a_journal_has_each_image_once_and_the_next_proxy_goes_on_from_it(tmp_path, monkeypatch):
    def ask(url, image, **options):
        engine.say(TOKENIZER, "ok")
        content = [{"type": "input_image", "image_url": data_url(image)}]
        client = openai.OpenAI(base_url=f"{url}/sessions/one/v1", api_key="none")
        return client.responses.create(model="m", input=[{"role": "user", "content": content}], **options).id

    engine = Engine()
    with proxy(TOKENIZER, engine, capture=tmp_path, processor=PROCESSOR) as url:
        last = ask(url, RED, previous_response_id=ask(url, RED))
    (journal,) = tmp_path.rglob("*.turns")
    assert journal.read_text().count(data_url(RED).split(",")[1]) == 1
    journal.write_text(journal.read_text().replace(vision.MARK, "@another@"))  # as another process writes it
    with proxy(TOKENIZER, engine, capture=tmp_path, processor=PROCESSOR) as url:
        ask(url, GREEN, previous_response_id=last)
        (record,) = httpx.get(f"{url}/sessions/one/trajectories").json()
    assert record["images"] == digests([RED, RED, GREEN])
    assert_trained_as_sampled([record], engine)


def test_every_file_reaches_the_engine_as_a_viewer_shows_it(talk):
    exif = Image.Exif()
    exif[0x0112] = 6
    grey = Image.fromarray(np.full((8, 8), 0x8000, np.uint16))
    cases = [
        (file_url(Image.new("RGBA", (8, 8)), "PNG"), Image.new("RGB", (8, 8), "white")),
        (file_url(grey, "PNG"), Image.new("RGB", (8, 8), (128, 128, 128))),
        (file_url(GREEN, "PNG", exif=exif), GREEN.transpose(Image.Transpose.ROTATE_270)),
        (file_url(GREEN, "WEBP", lossless=True), GREEN),
        (file_url(Image.new("RGB", (8, 8), "red"), "GIF"), Image.new("RGB", (8, 8), "red")),
        ("data:image/jpg;base64," + base64.encodebytes(tiny_vlm.png(RED)).decode().rstrip("=\n"), RED),
    ]
    talk.ask([user(*(part(url) for url, _ in cases))], "ok")
    sent = [open_image(image.file) for image in talk.engine.queries[0].images]
    assert digests(sent) == digests(image for _, image in cases)


REFUSED = {
    "fetches no URL": lambda: [user(part("http://127.0.0.1:9/cat.png"))],
    "has to be inline": lambda: [user(part("file:///cat.png"))],
    "not base64": lambda: [user(part("data:image/png;base64,é!"))],
    "not a PNG": lambda: [user(part(file_url(RED, "TIFF")))],
    "Image 2 cannot be used: its file is damaged": lambda: [user(part(RED), part(data_url(BLUE)[:422]))],
    "it is 8192x4097": lambda: [user(part(file_url(Image.new("1", (8192, 4097)), "PNG")))],
    f"limit is {limits.MAX_IMAGE_BYTES}": lambda: [user(part("data:image/png;base64," + "A" * (28 << 20)))],
    f"limit is {limits.MAX_IMAGES}": lambda: [user(*[part("data:image/png;base64,")] * (limits.MAX_IMAGES + 1))],
    "from the user or a tool": lambda: [{"role": "system", "content": [part(RED)]}, user("hi")],
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_used_is_refused_before_anything_is_sampled(talk, words):
    with pytest.raises(ApiError, match=words) as refusal:
        asyncio.run(talk.choices(REFUSED[words]()))
    assert refusal.value.status == 400
    assert not talk.engine.queries


def test_images_past_the_context_are_not_processed(monkeypatch):
    talk = Talk(TOKENIZER, context_length=100)
    talk.session.template.take_images(PROCESSOR, {})
    opened = []
    monkeypatch.setattr(vision, "open_image", lambda file: opened.append(file) or open_image(file))
    with pytest.raises(ApiError, match="maximum context length"):
        asyncio.run(talk.choices([user(*(part(picture("red", seed)) for seed in range(50)))]))
    assert len(opened) <= 3


def test_a_model_without_a_processor_refuses_images():
    with proxy(TOKENIZER, Engine()) as url:
        reply = httpx.post(
            f"{url}/sessions/one/v1/chat/completions", content=json.dumps({"messages": [user(part(RED))]})
        )
    assert reply.status_code == 400
    assert "the model takes none" in reply.text


def test_vllm_is_sent_one_token_for_an_image_of_any_number_of_tiles():
    text = "a<image><image>b\n<image>\n"
    expanded = PROCESSOR(text=[text], images=[RED, GREEN, BLUE])["input_ids"][0]
    assert tiles._collapse.replacement(PROCESSOR, None, expanded, None) == TOKENIZER.encode(text)
