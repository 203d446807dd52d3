import asyncio
import os
import shutil
import socket

import pytest
from transformers import AutoModelForCausalLM

from tests.proxy.command import compare, converse, tim_proxy
from tests.training import captures
from tim_plugin.cli import main
from tim_plugin.engine.sampler import Sampling
from tim_plugin.proxy.engines import BuiltinEngine
from tim_plugin.proxy.server import WebServer
from tim_plugin.remote.protocol import Query


def test_the_built_in_engine_s_records_match_the_model_and_are_saved_at_shutdown(tiny_moe, tmp_path):
    folder, said = tmp_path / "tim-plugin" / "sessions", []
    with tim_proxy("--model", tiny_moe, state=tmp_path, said=said) as url:
        records = converse(url, stop="3")
        assert len(list(folder.rglob("*.turns"))) == 8
    assert str(folder) in said[0]
    assert [len(record["turns"]) for record in records] == [3] * 8
    gap, agreement = compare(tiny_moe, records)
    assert gap < 1e-4 and agreement > 0.99
    assert captures(folder) == records


def test_no_capture_writes_nothing(tiny_moe, tmp_path, monkeypatch, capsys):
    async def serve_nobody(self, sockets):
        pass

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(WebServer, "serve", serve_nobody)
    assert main(["proxy", f"--model={tiny_moe}", "--port=0", "--no-capture"]) == 0
    assert "in memory only" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_the_built_in_engine_gives_up_a_cancelled_or_stopped_request(tiny_moe):
    model, passes = AutoModelForCausalLM.from_pretrained(tiny_moe), []
    model.model.register_forward_hook(lambda *_: passes.append(1))

    async def run():
        engine = BuiltinEngine(model, lambda ids: "x" * len(ids), routing_replay=False)
        doomed = asyncio.create_task(engine.generate(Query([4, 5], 200)))
        await asyncio.sleep(0)
        doomed.cancel()
        answer = await engine.generate(Query([4, 5], 200, stop=["xxx"]))
        await engine._loop._task
        return answer

    assert 3 <= len(asyncio.run(run()).token_ids) <= 4 and len(passes) < 10


@pytest.mark.parametrize("tiny", [Sampling(temperature=1e-50), Sampling(top_p=1e-50)])
def test_a_setting_too_small_for_float32_is_greedy_and_fails_no_other_request(tiny_moe, tiny):
    engine = BuiltinEngine(AutoModelForCausalLM.from_pretrained(tiny_moe), str, routing_replay=False)

    async def run():
        return await asyncio.gather(*(engine.generate(Query([4, 5], 4, each)) for each in (Sampling(0), tiny)))

    greedy, other = asyncio.run(run())
    assert other.token_ids == greedy.token_ids and other.log_probs == [0] * 4


def test_damaged_weights_are_a_start_up_error(tiny_moe, tmp_path, capsys):
    folder = shutil.copytree(tiny_moe, tmp_path / "model")
    os.truncate(folder / "model.safetensors", 100)
    assert main(["proxy", f"--model={folder}", "--port=0"]) == 2
    assert f"cannot load {folder}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--host=0.0.0.0"], "Set a key in TIM_PROXY_KEY"),
        (["--url=localhost:1"], "expected one like http://"),
        (["--chat-template=missing.jinja"], "missing.jinja"),
        (["--port=TAKEN"], "cannot listen on 127.0.0.1"),
    ],
)
def test_start_up_errors_name_the_fix(arguments, message, tiny_moe, capsys, monkeypatch):
    monkeypatch.delenv("TIM_PROXY_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [argument.replace("TAKEN", str(taken.getsockname()[1])) for argument in arguments]
        assert main(["proxy", f"--model={tiny_moe}", "--port=0", *arguments]) == 2
    assert message in capsys.readouterr().err
