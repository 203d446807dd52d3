"""`tim probe` and `tim proxy` against the makers' own HTTP servers, each started with and without the float32 head."""

import json
import socket
import sys
import time

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engines import tiny_moe
from tests.engines.stacks import ENGINES, SGLANG_ARGUMENTS
from tests.launcher import environment, output, running
from tests.proxy.command import assert_kept_sets_are_the_engine_s, compare, converse, tim_proxy
from tim_plugin import TimError
from tim_plugin.cli import main
from tim_plugin.probe import probe_server
from tim_plugin.remote.sampling import RemoteSampler

pytestmark = pytest.mark.slow
PROMPTS = torch.randint(2, tiny_moe.VOCABULARY, (64, 6), generator=torch.Generator().manual_seed(0)).tolist()


def vllm(fp32):
    arguments = ["vllm.entrypoints.openai.api_server", "--model=model", "--enforce-eager", "--block-size=32"]
    arguments += [f"--kv-cache-memory-bytes={16 << 20}", '--compilation-config={"custom_ops":["none"]}']
    return [*arguments, "--additional-config", json.dumps({"tim": {"fp32_lm_head": fp32}})], {"TIM_VLLM": "1"}


def sglang(fp32):
    options = SGLANG_ARGUMENTS | {"enable_fp32_lm_head": fp32, "skip_server_warmup": True}
    flags = [
        f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in options.items() if value
    ]
    return ["sglang.launch_server", "--model-path=model", *flags], {}


def probed(folder, stack, arguments, variables, then=lambda server: None):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--enable-return-routed-experts", "--host=127.0.0.1", f"--port={port}"]

    def load(dtype):
        return AutoModelForCausalLM.from_pretrained(folder / "model", dtype=dtype)

    with running(command, folder, environment(folder, stack, **variables)) as process:
        for _ in range(400):
            assert process.poll() is None, output(folder)[-6000:]
            try:
                server = RemoteSampler(f"http://127.0.0.1:{port}")
            except TimError:
                time.sleep(1)
            else:
                report = probe_server(load, server, PROMPTS, 48)
                print(f"{server.engine}\n{report}")
                then(server)
                return {fix: row.metrics for fix, row in report.rows.items()}
    pytest.fail("the server did not come up")


NEWEST = [pytest.param(name, marks=pytest.mark.sweep) for name in ("vllm-0.36.0", "sglang-1.0.1")]


@pytest.fixture(scope="module", params=["vllm", "sglang", *NEWEST])
def served(request, tmp_path_factory):
    """The model, the probe's rows without and with the float32 head, the proxy's records and the gate's exit codes."""
    engine, stack = vllm if "vllm" in request.param else sglang, ENGINES[request.param]
    tmp_path, records = tmp_path_factory.mktemp("served"), []
    tiny_moe.write_model(tmp_path / "model", logit_offset=4)

    (tmp_path / "prompts").write_text(json.dumps(PROMPTS))
    codes = {}

    def gate(server, option, name, *others):
        command = ["probe", tmp_path / "model", "--url", server.url, option, tmp_path / name, *others]
        return main(list(map(str, command)))

    def save(server):
        assert gate(server, "--save", "stock.json", "--prompts", tmp_path / "prompts", "--max-new-tokens=24") == 0
        codes["same server"] = gate(server, "--baseline", "stock.json", "--seed=1")
        baseline = json.loads((tmp_path / "stock.json").read_text())
        baseline["gaps"] = [[gap / 3 for gap in row] for row in baseline["gaps"]]
        (tmp_path / "better.json").write_text(json.dumps(baseline))
        codes["three times the gaps"] = gate(server, "--baseline", "better.json", "--seed=2")

    def talk(server):
        with tim_proxy("--model", tmp_path / "model", "--url", server.url, "--routing-replay") as url:
            records.extend(converse(url, stop="3"))
            assert_kept_sets_are_the_engine_s(url)
            # With no max_tokens, a reply may take the rest of the context, and the engine must accept that.
            client = openai.OpenAI(base_url=f"{url}/sessions/long/v1", api_key="none")
            long = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "1 " * 249}])
            assert long.usage.total_tokens >= 250

    stock = probed(tmp_path, stack, *engine(False), save)
    fixed = probed(tmp_path, stack, *engine(True), talk)
    return tmp_path / "model", stock, fixed, records, codes


def test_the_gate_passes_the_same_server_and_fails_a_worse_one(served):
    assert served[-1] == {"same server": 0, "three times the gaps": 1}


def test_the_proxy_records_each_turn_s_tokens_log_probs_and_routes(served):
    model, _, _, records, _ = served
    assert [len(record["turns"]) for record in records] == [3] * 8
    gap, agreement = compare(model, records, torch.bfloat16)
    assert gap < 0.02 and agreement > 0.95  # bf16 against float32


def test_each_switch_lowers_the_mismatch(served):
    _, stock, fixed, _, _ = served
    assert "FP32 head, trainer only" in stock and "FP32 head" in fixed  # told from the engine's own numbers
    assert stock["routing replay"]["tim/k3"] < stock["none"]["tim/k3"]
    assert fixed["routing replay"]["tim/k3"] > 1.3 * fixed["routing replay + FP32 head"]["tim/k3"]
    assert fixed["FP32 head"]["tim/k3"] > fixed["routing replay + FP32 head"]["tim/k3"]
    assert stock["routing replay"]["tim/k3"] > 1.3 * fixed["routing replay + FP32 head"]["tim/k3"]
