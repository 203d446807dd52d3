"""What a session holds after 10 and after 100 turns with a new screenshot in each, with SmolVLM's own processor."""

import asyncio
import gc
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from pydantic_core import to_json
from transformers import AutoTokenizer, Idefics3Processor

from benchmarks.hardware import describe
from tim_plugin.data.images import ImageFile, as_png
from tim_plugin.hf.loading import load_image_processor
from tim_plugin.proxy.api.openai_chat import ChatCompletionRequest
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.limits import Limits
from tim_plugin.proxy.session import Session, SessionSettings
from tim_plugin.proxy.sessions import Sessions
from tim_plugin.proxy.store import Store
from tim_plugin.remote.protocol import Answer, Query

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


class _Clicker:
    async def generate(self, query: Query) -> Answer:
        ids = [1000 + len(query.images)] * 20 + [min(query.stop_ids)]
        return Answer(ids, [-1.0] * len(ids), "stop")


def _screenshot(seed: int) -> ImageFile:
    """1280x720, with a panel that does not compress."""
    pixels = np.full((720, 1280, 3), 240, np.uint8)
    pixels[:200, :300] = np.random.default_rng(seed).integers(0, 256, (200, 300, 3))
    return ImageFile("", as_png(Image.fromarray(pixels)))


async def held() -> None:
    processor = Idefics3Processor(load_image_processor(_MODEL), AutoTokenizer.from_pretrained(_MODEL), image_seq_len=64)
    template = Template(processor.tokenizer)
    template.take_images(processor, {})
    files = [_screenshot(seed) for seed in range(100)]
    urls = [image.data_url() for image in files]
    messages: list[object] = []
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder), "")
        sessions = Sessions(lambda: Session(template, _Clicker(), SessionSettings(1 << 17)), Limits(), store)
        tracemalloc.start()
        for number, url in enumerate(urls, 1):
            messages.append({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]})
            started = time.perf_counter()
            with sessions.use("one") as session:
                (turn,) = await session.complete(
                    ChatCompletionRequest.read(to_json({"messages": messages}), session)[1]
                )
            seconds = time.perf_counter() - started
            messages.append(turn.reply.message())
            if number in (10, 100):
                gc.collect()
                sizes = [len(image.file) for image in files[:number]]
                disk = sum(path.stat().st_size for path in Path(folder).rglob("*.turns"))
                print(
                    f"{number} turns, {turn.length} tokens, {sum(sizes) / 1e6:.1f} MB of files, "
                    f"{np.cumsum(sizes).sum() / 1e6:.0f} MB of them sent: "
                    f"{tracemalloc.get_traced_memory()[0] / 1e6:.1f} MB held, {disk / 1e6:.1f} MB on disk, "
                    f"{psutil.Process().memory_info().rss / 1e6:.0f} MB resident, {seconds:.2f} s for that turn"
                )


if __name__ == "__main__":
    print(describe())
    asyncio.run(held())
