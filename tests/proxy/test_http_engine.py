"""Replies that a working vLLM or SGLang does not give on demand. tests/engines has the real servers."""

import asyncio
import base64
import contextlib
import socket

import pytest
import torch
from fastapi import FastAPI, Request, Response

from tests.proxy.scripted import served
from tests.proxy.styles import style
from tim_plugin import TimError
from tim_plugin.data.routes import RouteLayout
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.engines import HttpEngine
from tim_plugin.proxy.errors import ApiError
from tim_plugin.proxy.sampling import Draw
from tim_plugin.remote.client import Client
from tim_plugin.remote.protocol import Query

LAYOUT = RouteLayout(moe_layers=(1,), layers=2, experts=64, top_k=2)


def sampled(owner, *replies, url=None, **query):
    app, replies, bodies = FastAPI(), list(replies), []
    app.get("/v1/models")(lambda: {"data": [{"id": "m", "owned_by": owner}]})

    @app.post("/generate" if owner == "sglang" else "/v1/completions")
    async def generate(request: Request):
        bodies.append(await request.json())
        return replies.pop(0)

    async def run(url):
        client = Client(url)
        try:
            engine = HttpEngine(await client.connect(), LAYOUT)
            await (draw := Draw(engine, Query([10, 11], 8, **query), Template(style("llama").tokenizer))).more()
            return draw.sample
        finally:
            await client.close()

    with contextlib.nullcontext(url) if url else served(app) as url:
        return asyncio.run(run(url)), bodies


def vllm(ids=(12,), log_probs=(-1.0,), echo=(10, 11), finish="stop"):
    choice = {"token_ids": ids, "prompt_token_ids": echo, "logprobs": {"token_logprobs": log_probs}}
    return {"choices": [choice | {"finish_reason": finish}]}


def sglang(ids, finish, version, experts=None):
    meta = {"output_token_logprobs": [[-token / 10, token, None] for token in ids], "weight_version": version}
    if experts:
        routes = torch.tensor([[[0, 0], [expert, 63]] for expert in experts], dtype=torch.int32)
        meta["routed_experts"] = base64.b64encode(routes.numpy().tobytes()).decode()
    return {"output_ids": ids, "meta_info": meta | {"finish_reason": {"type": finish}}}


@pytest.mark.parametrize(
    "reply, message",
    [
        (vllm(echo=[10, 99]), "prompt ids that differ from those sent, first at index 1"),
        (vllm(echo=[99]), "first at index 0"),
        (vllm([1, 2, 3, 4, 5], [-1.0] * 4), "5 token ids with 4 log-probs"),
        (vllm(["a"]), "a token id is invalid"),
        (vllm(finish="error"), "ended the completion with 'error'"),
        (vllm([], []), "without sampling a token"),
        ({"choices": [{"text": "ab"}]}, "lacks token ids"),
        (Response("out of memory", 500), "answered 500: out of memory"),
        (Response("<html>"), "no JSON"),
    ],
)
def test_a_bad_reply_is_refused(reply, message):
    with pytest.raises(TimError, match=message):
        sampled("vllm", reply)


def test_a_request_that_the_engine_refuses_is_the_client_s_error():
    with pytest.raises(ApiError, match="too long") as error:
        sampled("vllm", Response("too long", 400))
    assert error.value.status == 400
    with pytest.raises(ApiError, match="seed cannot be honoured"):
        sampled("sglang", seed=1)


def test_a_server_that_is_down_is_named():
    with socket.socket() as closed, pytest.raises(TimError, match="Is the server up"):
        closed.bind(("127.0.0.1", 0))
        sampled("vllm", url=f"http://127.0.0.1:{closed.getsockname()[1]}")


def test_an_aborted_reply_resumes_and_each_part_keeps_its_version_and_routes():
    result, bodies = sampled(
        "sglang",
        sglang([20, 21, 22], "abort", "7", [1, 2, 3, 4]),
        sglang([], "abort", "7"),
        sglang([30], "abort", "8"),  # with no routes it cannot be replayed
        sglang([23, 24], "stop", "8", [5, 6]),
    )
    assert (result.ids, result.versions) == ([20, 21, 22, 23, 24], [7, 7, 7, 8, 8])
    assert result.log_probs == [-2.0, -2.1, -2.2, -2.3, -2.4]
    assert result.routes[:, 0, 0].tolist() == [1, 2, 3, 4, 5, 6]
    assert (bodies[-1]["input_ids"], bodies[-1]["routed_experts_start_len"]) == ([10, 11, 20, 21, 22], 4)
