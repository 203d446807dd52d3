"""Vision-language models in whole runs on the makers' engines, and behind `tim proxy` on their servers."""

import json
import re
import shutil
import socket
import sys
from pathlib import Path

import httpx
import openai
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForImageTextToText

from tests.engines import test_servers, tiny_vlm
from tests.engines.programs import looking_agent
from tests.engines.stacks import ENGINES, VISION
from tests.launcher import environment, launch, output, running
from tests.proxy.scripted import eventually
from tests.training import ACTOR, ROLLOUT, SMALL, captures, main_ppo
from tim_plugin.cli import demo, main
from tim_plugin.data.images import from_base64, open_image
from tim_plugin.data.record import read_record, record_files
from tim_plugin.hf.loading import load_image_processor

pytestmark = pytest.mark.slow
SOUND_K3 = 2e-3
PLANTED = ("missing_image", "image_size", "image_order")
TIM = Path(sys.executable).with_name("tim")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm")
    launch([sys.executable, "-m", "tests.engines.tiny_vlm", folder / "model"], folder, environment(folder, VISION))
    return folder / "model"


def train(folder, engine, steps, *overrides, settings=(), **options):
    own = {
        "data.shuffle": False,
        "data.max_prompt_length": 256,
        "data.max_response_length": 8,
        "reward.custom_reward_function.path": tiny_vlm.__file__,
        "++tim.capture.dir": folder / "captures",
    }
    settings = demo.verl_settings(folder, steps) | SMALL | own | dict(settings)
    return main_ppo(folder, settings, *overrides, stacks=[ENGINES[engine], VISION], **options)


def incidents(run, step):
    record = read_record(record_files(run.folder / "checkpoints"), [])
    return [incident for incident in record.incidents if incident.first_step == step]


def named(run, step):
    return {(incident.finding.cause, incident.finding.side) for incident in incidents(run, step)}


@torch.no_grad()
def gaps(folder, records):
    """Each sampled token's |d| between the engine and plain transformers, which is given the captured images."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = load_image_processor(folder)
    files = {digest: file for record in records for digest, file in record.get("image_data", {}).items()}
    found = []
    for record in records:
        ids = torch.tensor([record["token_ids"]])
        inputs = {"mm_token_type_ids": (ids == model.config.image_token_id).long()}
        if images := [open_image(from_base64(files[digest])) for digest in record.get("images", ())]:
            inputs |= processor(images=images, return_tensors="pt")
        scores = model(ids, **inputs).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        pairs = zip(scores.tolist(), record["rollout_log_probs"][1:], strict=True)
        found += [abs(score - sampled) for score, sampled in pairs if sampled is not None]
    return torch.tensor(found)


@pytest.fixture(scope="module", params=["vllm", pytest.param("sglang", marks=pytest.mark.sweep)])
def run(request, model, tmp_path_factory):
    """Steps 2, 4 and 6 have faults in their images, and the sync before step 3 leaves the vision tower out."""
    folder = tmp_path_factory.mktemp(request.param)
    shutil.copytree(model, folder / "model")
    tiny_vlm.write_dataset(folder / "data.parquet", 32)
    faults = "none trainer none engine" + " none processor" * (request.param == "vllm")
    variables = {"IMAGE_FAULTS": faults, "LOST_SYNCS": "2", "LOST_TENSORS": "visual"}
    loop = f"{ROLLOUT}.agent.default_agent_loop=spoilt_images"
    return train(folder, request.param, 6, "+tim@tim=auto", loop, watchers=["broken_sync"], env=variables)


def test_auto_aligns_a_model_with_multimodal_rope(run):
    for feature in ("token_passthrough", "fp32_lm_head", "routing_replay"):
        assert re.search(rf"{feature} +\| on ", run.log)
    assert "Turned off" not in run.log
    assert "video and audio are unchecked" in run.log
    assert set(run.metric("tim/errors") + run.metric("tim/guard/errors")) == {0}
    for step in (1, 3, 5):  # the last has the images of step 2, whose embeddings an engine may have kept
        metrics = run.steps[step]
        assert metrics["tim/k3"] < SOUND_K3
        assert metrics["tim/rerouted_ratio"] < 0.05
        assert metrics["tim/images_checked_ratio"] == 1
        assert metrics["tim/images_differ_ratio"] == 0
        assert metrics["tim/fallback_row_ratio"] == 0
        assert metrics["tim/guard/status"] == 0


def test_the_engine_and_the_captured_images_agree_with_transformers(run):
    records = [record for record in captures(run.folder / "captures") if record["step"] == 1]
    assert sum(len(record.get("image_data", ())) for record in records) <= 8 < len(records)
    assert gaps(run.folder / "model", records).mean() < 0.01


def test_a_sync_that_misses_the_vision_tower_is_repaired(run):
    (incident,) = incidents(run, 3)
    assert (incident.finding.cause, incident.state) == ("stale_weights", "repaired")
    assert "visual." in incident.finding.evidence
    assert min(run.metric("tim/guard/sync_verified_ratio")) > 0.95


@pytest.mark.parametrize("step, side", [(2, "trainer"), (4, "engine")])
def test_each_planted_fault_is_named_with_its_side(run, step, side):
    assert named(run, step) == {(cause, side) for cause in PLANTED}
    assert all("In trajectory " in incident.finding.evidence for incident in incidents(run, step))


def test_an_engine_that_resizes_otherwise_is_named(run):
    if "log-probs from vllm" not in run.log:
        pytest.skip("veRL passes SGLang no settings for its processor")
    assert named(run, 6) == {("image_size", "engine")}
    assert "tokens in the engine" in incidents(run, 6)[0].finding.evidence


def test_the_doctor_rescores_a_run_s_capture_and_reads_its_incident(run, capsys):
    def doctor(*arguments):
        assert main(["doctor", *map(str, arguments), "--json"]) in (0, 1)
        return json.loads(capsys.readouterr().out)

    (first,) = (run.folder / "captures").glob("step-0000001-*")
    shutil.copy(first, alone := run.folder / "first.jsonl")
    verdict = doctor(alone, "--model", run.folder / "model")
    assert any(note.startswith("Rescored") for note in verdict["notes"])
    assert "could not be rescored" not in verdict["verdict"]
    (anomaly,) = (run.folder / "captures" / "anomalies").glob("anomaly-0000002-*")
    assert any("image_data" in json.loads(line) for line in anomaly.read_text().splitlines())
    findings = doctor(anomaly)["findings"]
    assert ("image_order", "trainer") in [(finding["cause"], finding["side"]) for finding in findings]


@pytest.mark.sweep
def test_monitor_changes_nothing_in_sglang_and_says_what_it_does(model, tmp_path):
    shutil.copytree(model, tmp_path / "model")
    tiny_vlm.write_dataset(tmp_path / "data.parquet", 8)
    loop = f"{ROLLOUT}.agent.default_agent_loop=spoilt_images"
    run = train(tmp_path, "sglang", 1, "+tim@tim=monitor", loop, watchers=(), env={"IMAGE_FAULTS": "none"})
    assert named(run, 1) == {("image_tokens", "engine")}
    assert "SGLang keeps an image's embedding across weight syncs" in run.log


@pytest.mark.sweep
@pytest.mark.parametrize("engine, is_v1", [("vllm", True), ("sglang", True), ("vllm", False)])
def test_an_agent_that_gets_a_picture_from_a_tool_trains(model, tmp_path, engine, is_v1):
    shutil.copytree(model, tmp_path / "model")
    tiny_vlm.write_dataset(tmp_path / "data.parquet", 32)
    settings = {"++tim.agent.function": f"{looking_agent.__file__}:agent", "data.max_response_length": 128}
    run = train(tmp_path, engine, 3, "+tim=[auto,agent]", f"trainer.use_v1={is_v1}", settings=settings, watchers=())
    records = [record for record in captures(tmp_path / "captures") if record["step"] == 1]
    kinds = {(len(record["turns"]), len(record.get("images", ()))) for record in records}
    assert {(2, 1), (1, 2)} <= kinds  # from the tool, and from the data set
    assert gaps(tmp_path / "model", records).mean() < 0.01
    assert max(run.metric("tim/k3")) < SOUND_K3
    assert set(run.metric("tim/passthrough_checked_ratio") + run.metric("tim/images_checked_ratio")) == {1}
    assert set(run.metric("tim/images_differ_ratio") + run.metric("tim/errors")) == {0}
    assert max(run.metric("actor/grad_norm")) > 0


@pytest.mark.sweep
def test_smolvlm_trains_on_a_task_that_needs_the_picture(tmp_path):
    """With one tile to an image, which a CPU can afford."""
    saved = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns=["onnx/*"])
    shutil.copytree(saved, tmp_path / "model")
    path = tmp_path / "model" / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_image_splitting": False}))
    tiny_vlm.write_halves(tmp_path / "data.parquet", 8)
    counts = ("data.train_batch_size", f"{ACTOR}.ppo_mini_batch_size", f"{ACTOR}.ppo_micro_batch_size_per_gpu")
    settings = dict.fromkeys(counts, 2) | {f"{ROLLOUT}.n": 4, f"{ACTOR}.optim.lr": 2e-6, "data.max_response_length": 6}
    memory = f"++{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes={128 << 20}"
    sizes = (f"{ROLLOUT}.max_model_len=512", f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=256")
    run = train(tmp_path, "vllm", 3, "+tim@tim=auto", memory, *sizes, settings=settings, watchers=())
    # Plain transformers in bfloat16 is a k3 of 0.015 from itself in float32 on these answers.
    assert max(run.metric("tim/k3")) < 0.02
    assert max(run.metric("actor/grad_norm")) > 0
    assert set(run.metric("tim/guard/status") + run.metric("tim/images_differ_ratio")) == {0}
    assert set(run.metric("tim/images_checked_ratio")) == {1}
    assert min(run.metric("tim/guard/sync_verified_ratio")) > 0.95


@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_tim_proxy_serves_images_from_the_makers_servers(model, tmp_path, engine):
    tiny_vlm.write_as_published(model, tmp_path / "model")
    (proxy := tmp_path / "proxy").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [listener.getsockname()[1] for listener in (first, second)]
    engine_url, url = (f"http://127.0.0.1:{port}" for port in ports)
    arguments, variables = getattr(test_servers, engine)(False)
    server = [sys.executable, "-m", *arguments, "--enable-return-routed-experts", "--host=127.0.0.1"]
    command = [TIM, "proxy", "--model", model, "--url", engine_url, "--port", ports[1], "--no-capture"]
    with running(
        [*server, f"--port={ports[0]}"], tmp_path, environment(tmp_path, ENGINES[engine], VISION, **variables)
    ) as up:
        wait_for(f"{engine_url}/v1/models", up, tmp_path)
        with running(command, proxy, environment(proxy, VISION)) as up:
            wait_for(f"{url}/health", up, proxy)
            records = [record for index in range(6) for record in look_twice(f"{url}/sessions/{index}", index)]
    assert "images: yes" in output(proxy)
    assert [(len(record["turns"]), len(record["images"])) for record in records] == [(2, 3)] * 6
    assert all("routes" in record for record in records)
    assert gaps(model, records).median() < 0.005
    assert gaps(model, records).mean() < 0.03


def wait_for(url, process, folder):
    def answers():
        assert process.poll() is None, output(folder)[-6000:]
        try:
            return httpx.get(url).is_success
        except httpx.TransportError:
            return False

    eventually(answers, pause=1, seconds=300)


def look_twice(url, seed):
    def shown(*colours):
        urls = [looking_agent.data_url(looking_agent.picture(colour, seed)) for colour in colours]
        images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return {"role": "user", "content": [*images, {"type": "text", "text": looking_agent.QUESTION}]}

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    messages = []
    for message in (shown("red", "blue"), shown("green")):
        messages.append(message)
        messages.append(client.chat.completions.create(model="any", messages=messages, max_tokens=4).choices[0].message)
    return httpx.get(f"{url}/trajectories").json()
