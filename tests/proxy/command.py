"""Runs `tim proxy` as a user does, and checks its records against transformers."""

import asyncio
import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import httpx
import openai
import torch
from transformers import AutoModelForCausalLM

from tim_plugin import Trajectory, record_routes, score
from tim_plugin.data.route_codec import decode_routes


@contextlib.contextmanager
def tim_proxy(*arguments, state=None, said=None):
    """`state` stands for the user's state folder. `said` is given start-up's line about sessions."""
    command = [Path(sys.executable).with_name("tim"), "proxy", "--port=0", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as scratch:
        variables = os.environ | {"XDG_STATE_HOME": str(state or scratch)}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
            try:
                url = re.search(r"(http://\S+)/sessions/ID/v1", process.stdout.readline())[1]
                if said is not None:
                    said.append(next(line for line in process.stdout if "sessions:" in line))
                yield url
            finally:
                process.send_signal(signal.SIGTERM)


def converse(url, stop, sessions=8):
    """The records of three-turn conversations held at once. Every other one streams."""

    async def talk(client, index):
        client = client.with_options(base_url=f"{url}/sessions/{index}/v1")
        messages, options = [], {"model": "any", "max_tokens": 12, "stop": stop if index % 4 < 2 else None}
        for question in ("Repeat this digit : 1", "2 3", "digit"):
            messages.append({"role": "user", "content": question})
            if index % 2:
                chunks = await client.chat.completions.create(messages=messages, stream=True, **options)
                text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
            else:
                text = (await client.chat.completions.create(messages=messages, **options)).choices[0].message.content
            assert not options["stop"] or stop not in text
            messages.append({"role": "assistant", "content": text})

    async def talk_all():
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            await asyncio.gather(*(talk(client, index) for index in range(sessions)))

    asyncio.run(talk_all())
    return [record for index in range(sessions) for record in httpx.get(f"{url}/sessions/{index}/trajectories").json()]


def assert_kept_sets_are_the_engine_s(url, count=64):
    """Draws one token many times. The engine's draws have to fill the recorded set, and to stay inside it."""
    asked = {"prompt": [5, 6, 7], "max_tokens": 1, "n": count, "temperature": 1.5, "top_p": 0.7, "top_k": 4}
    httpx.post(f"{url}/sessions/sets/v1/completions", json=asked, timeout=300).raise_for_status()
    records = httpx.delete(f"{url}/sessions/sets").json()
    sets = Counter(frozenset(record["sampling"][0]["kept_ids"][0]) for record in records)
    ((kept, times),) = sets.most_common(1)
    probs = {
        record["token_ids"][-1]: math.exp(record["sampling"][0]["kept_log_probs"][0])
        for record in records
        if record["token_ids"][-1] in kept
    }
    assert times > 0.9 * count, sets  # rounding may move the edge from one batch to the next
    assert set(probs) == kept
    assert math.isclose(sum(probs.values()), 1, abs_tol=0.05)


@torch.no_grad()
def compare(folder, records, engine_dtype=torch.float32):
    """Against the model in float32: the largest gap in log-probs under replay, and the share of routes that agree.

    Each token's gap is counted beyond what rounding to `engine_dtype` explains at that token. In a few contexts a
    small trained model magnifies rounding a thousandfold, and transformers in bf16 is then 0.3 off as well.
    """
    model, trajectories, agree = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), [], []
    for record in records:
        log_probs, routes = [value or 0.0 for value in record["rollout_log_probs"]], decode_routes(record["routes"])
        trajectories.append(Trajectory(record["token_ids"], record["mask"], log_probs, routes=routes))
        with record_routes(model) as recorder:
            model(torch.tensor([record["token_ids"]]))
        agree.append((recorder.routes[0, :-1].sort().values == routes[:-1].sort().values).all(-1))
    scored = torch.cat(score(model, trajectories))
    sampled = torch.tensor([value for trajectory in trajectories for value in trajectory.rollout_log_probs])
    noise = (_scores_with_rounding(model, trajectories, engine_dtype) - scored).square().mean(0).sqrt()
    return ((scored - sampled).abs() - 6 * noise).max().item(), torch.cat(agree).float().mean().item()


def _scores_with_rounding(model, trajectories, dtype, repeats=16):
    """[repeats, tokens], with an error of the size of that type's rounding on each module's output."""
    generator, half_step = torch.Generator().manual_seed(0), torch.finfo(dtype).eps / 2

    def disturb(_module, _inputs, output):
        if isinstance(output, torch.Tensor):
            return output * torch.empty_like(output).uniform_(1 - half_step, 1 + half_step, generator=generator)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if not list(module.children()):
                hooks.enter_context(module.register_forward_hook(disturb))
        return torch.stack([torch.cat(score(model, trajectories)) for _ in range(repeats)])
