import argparse
import base64
import gzip
import io
import json
import math
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch

from tests.align.models import tiny
from tim_plugin import TimError, Trajectory, generate, use_fp32_lm_head
from tim_plugin.cli import probe as command
from tim_plugin.engine.sampler import Sampling
from tim_plugin.probe import Rollout, measure, probe

MOE = {"mlp_only_layers": [1], "norm_topk_prob": True}


@pytest.fixture
def tim_probe(tmp_path, capsys):
    (tmp_path / "prompts").write_text("[5, 6, 7]\n\n[9]\n")

    def run(model, *options):
        if model:
            model.save_pretrained(tmp_path / "model")
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        common = ["--prompts", tmp_path / "prompts", "--sequences", 3, "--max-new-tokens", 8, "--device", "cpu"]
        assert command.run(parser.parse_args(map(str, [tmp_path / "model", *common, *options]))) == 0
        return capsys.readouterr().out

    return run


def k3_by_fix(output):
    rows = [line.rsplit(maxsplit=7) for line in output.split("\n\n")[1].splitlines()[1:]]
    return {row[0]: float(row[2]) for row in rows}


def test_the_table_and_the_capture_agree(tim_probe, tmp_path):
    output = tim_probe(tiny(**MOE), "--top-p", 0.7, "--capture", tmp_path / "c.jsonl.gz")
    k3, everything = k3_by_fix(output), "routing replay + sampling replay + FP32 head"
    fixes = ["sampling replay", "routing replay", "FP32 head", everything, "float16 on both sides", "exact"]
    assert list(k3) == ["none", *fixes] and k3["exact"] == 0
    assert max(k3["sampling replay"], k3[everything]) < k3["none"] / 10
    assert "Advised recipe: +tim@tim=auto" in output
    records = [json.loads(line) for line in gzip.decompress((tmp_path / "c.jsonl.gz").read_bytes()).splitlines()]
    columns = [zip(each["trainer_log_probs"], each["rollout_log_probs"], strict=True) for each in records]
    d = [old - rollout for pairs in columns for old, rollout in pairs if rollout is not None]
    assert len(d) == 24
    assert sum(math.expm1(value) - value for value in d) / 24 == pytest.approx(k3["none"], rel=0.01)
    assert "routes" not in records[0]  # the doctor would take them for replayed
    assert (records[0]["format"], records[0]["top_p"]) == (1, 0.7)


@pytest.mark.parametrize("family", ["qwen3", "phimoe"])
def test_a_model_without_replay_is_advised_dense(family):
    report = probe(lambda dtype: tiny(family, dtype), [[5, 6]], 3, Sampling())
    assert report.recipe == "dense"
    assert list(report.rows) == ["none", "FP32 head", "float16 on both sides", "exact"]
    assert ("phimoe cannot be replayed" in str(report)) == (family == "phimoe")


def test_a_model_that_cannot_be_made_exact_still_gets_its_table():
    report = probe(lambda dtype: tiny("jamba", dtype), [[5, 6]], 3, Sampling())
    assert "exact" not in report.rows and "jamba cannot be made exact: it has" in str(report)


def test_a_model_that_overflows_float16_still_gets_its_table():
    def load(dtype):
        model = tiny("qwen3", dtype)
        model.model.embed_tokens.weight.data.mul_(1e6)
        return model

    assert "float16 is not measured" in str(probe(load, [[5, 6]], 3, Sampling()))


def test_argmax_flips_are_counted():
    model = tiny()
    [greedy] = generate(model, [[5, 6]], 6, temperature=0)
    favourites = greedy.token_ids[2:]
    favourites[1], favourites[4] = (favourites[1] + 1) % 96, (favourites[4] + 1) % 96
    trajectory = Trajectory(greedy.token_ids, greedy.mask, greedy.rollout_log_probs)
    assert measure(model, Rollout([trajectory], [favourites], Sampling())).argmax_flips == 2


def reply(engine, model, body, with_routes):
    """A completion in the engine's wire format."""
    prompt = body["prompt" if engine == "vllm" else "input_ids"]
    steps = []
    with model.register_forward_hook(lambda _, args, out: steps.append(out.logits[0, -1].float().log_softmax(-1))):
        [sampled] = generate(model, [prompt], 8, routing_replay=True)
    ids, log_probs = sampled.token_ids[len(prompt) :], sampled.rollout_log_probs[len(prompt) :]
    top = [list(zip(*(part.tolist() for part in step.topk(2)), strict=True)) for step in steps]
    routes = np.zeros((len(sampled) - 1, 3, 2), np.int32)
    routes[:, [0, 2]] = sampled.routes[:-1].numpy()
    file = io.BytesIO()
    np.save(file, routes.astype(np.uint8))
    text = base64.b64encode(file.getvalue() if engine == "vllm" else routes.tobytes()).decode() if with_routes else None
    if engine == "vllm":
        top = [{f"token_id:{token}": value for value, token in step} for step in top]
        choice = {"token_ids": ids, "prompt_token_ids": prompt, "routed_experts": text}
        return {"choices": [{**choice, "logprobs": {"token_logprobs": log_probs, "top_logprobs": top}}]}
    chosen = [[value, token, None] for value, token in zip(log_probs, ids, strict=True)]
    top = [[[value, token, None] for value, token in step] for step in top]
    return {"meta_info": {"output_token_logprobs": chosen, "output_top_logprobs": top, "routed_experts": text}}


@contextmanager
def serve(engine, answer):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send({"data": [{"id": "tiny", "owned_by": engine}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send(answer(body) if self.path == {"vllm": "/v1/completions", "sglang": "/generate"}[engine] else None)

        def send(self, payload):
            self.send_response(404 if payload is None else 200)
            self.end_headers()
            self.wfile.write(json.dumps(payload).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("fixed", [False, True])
def test_a_server(tim_probe, engine, fixed):
    model, served = tiny(dtype=torch.bfloat16, **MOE), tiny(dtype=torch.bfloat16, **MOE)
    # Without AVX-512, decoding and a forward pass round bf16 layers differently, by more than a head rounds logits
    # near 1. An offset that all logits share leaves the policy alone, and makes them as large as a trained model's.
    for each in (model, served):
        each.lm_head.weight.data[:, 0] = 64
    if fixed:
        use_fp32_lm_head(served)
    with serve(engine, lambda body: reply(engine, served, body, with_routes=fixed)) as url:
        output = tim_probe(model, "--url", url + "/v1")
    k3 = k3_by_fix(output)
    if fixed:
        assert list(k3) == ["none", "routing replay", "FP32 head", "routing replay + FP32 head"]
        assert 10 * k3["routing replay + FP32 head"] < k3["none"] < 0.05
    else:
        assert list(k3) == ["none", "FP32 head, trainer only"]
        assert "--enable-return-routed-experts" in output


@pytest.mark.parametrize(
    ("engine", "answer", "message"),
    [
        ("other", None, "expected vllm or sglang"),
        ("vllm", None, "answered 404"),
        ("sglang", {"text": "hello"}, "lacks token ids"),
        ("vllm", {"choices": [{"prompt_token_ids": [5, 8]}]}, "first at index 1"),
    ],
)
def test_a_server_that_cannot_be_measured(tim_probe, engine, answer, message):
    with serve(engine, lambda _: answer) as url, pytest.raises(TimError, match=message):
        tim_probe(tiny("qwen3"), "--url", url)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sequences", 0], "at least 1"),
        (["--url", "nowhere"], "expected one like"),
        (["--url", "nowhere", "--top-k", 5], "no truncation"),
        (["--capture", "missing/file"], "folder that exists"),
        (["--prompts", "missing"], "cannot read"),
        (["--device", "abacus"], "not available"),
        ([], "cannot load"),
    ],
)
def test_unusable_arguments(tim_probe, options, message):
    with pytest.raises(TimError, match=message):
        tim_probe(None, *options)
