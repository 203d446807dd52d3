"""What a session holds after 10 and after 100 turns, under a template that drops earlier reasoning."""

import copy
import gc
import tempfile
import tracemalloc
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_json

from tests.fixtures.proxy.stand_in import reply_to
from tim_plugin.proxy.api.openai_chat import ChatCompletionRequest
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.limits import Limits
from tim_plugin.proxy.session import Session, SessionSettings
from tim_plugin.proxy.sessions import Sessions
from tim_plugin.proxy.store import Store
from tim_plugin.proxy.turns import branches
from tim_plugin.remote.protocol import Answer, Query

# Qwen3-30B-A3B's: one byte for each of 8 experts in 48 layers.
_ROUTE = (48, 8)
_TEMPLATE = (
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content.split('</think>')[-1] | trim }}"
    "<|end_of_text|>{% endfor %}{{ '<|start_of_role|>assistant<|end_of_role|>' if add_generation_prompt }}"
)


class _Reasoner:
    """Reasons for 200 tokens and answers in 100."""

    def __init__(self, template: Template) -> None:
        self._open, self._close = template.encode("<think>"), template.encode("</think>")

    async def generate(self, query: Query) -> Answer:
        drawn = reply_to(query.prompt_ids[-50:], 300)
        ids = [*self._open, *drawn[:200], *self._close, *drawn[200:]]
        routes = torch.zeros(len(query.prompt_ids) + len(ids) - 1, *_ROUTE, dtype=torch.int8)
        return Answer(ids, [-token / 9999 for token in ids], "stop", routes=routes[query.routes_from :])


async def held(tokenizer: Any) -> None:
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = _TEMPLATE
    template, messages = Template(tokenizer), list[object]()
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder), "")
        sessions = Sessions(lambda: Session(template, _Reasoner(template), SessionSettings(1 << 17)), Limits(), store)
        tracemalloc.start()
        for number in range(1, 101):
            messages.append({"role": "user", "content": f"{number:04} " + "The quick brown fox jumps again. " * 30})
            with sessions.use("one") as session:
                (turn,) = await session.complete(
                    ChatCompletionRequest.read(to_json({"messages": messages}), session)[1]
                )
            messages.append(turn.reply.message())
            if number in (10, 100):
                gc.collect()
                tensors = [each.sample.routes for each in session.turns if each.sample.routes is not None]
                routes = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
                apart = sum(each.length for each in session.turns) * _ROUTE[0] * _ROUTE[1]
                disk = sum(path.stat().st_size for path in Path(folder).rglob("*.turns"))
                print(
                    f"{number} turns, {len(branches(session.turns))} sequences, "
                    f"{turn.length} tokens: {routes / 1e6:.1f} MB of routes against {apart / 1e6:.0f} MB with none "
                    f"shared, {tracemalloc.get_traced_memory()[0] / 1e6:.1f} MB besides, {disk / 1e6:.1f} MB on disk"
                )
        tracemalloc.stop()
