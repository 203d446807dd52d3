import asyncio

import pytest
import torch
from verl.workers.config import HFModelConfig, RolloutConfig

from tim_adapters.verl.engines.built_in.server import RolloutServer
from tim_plugin import TimError


@pytest.fixture
def server(tiny_moe):
    config = RolloutConfig(name="tim", tensor_model_parallel_size=1, dtype="float32", load_format="auto")
    return RolloutServer(config, HFModelConfig(path=str(tiny_moe), override_config={"attn_implementation": "sdpa"}), 0)


def ask(server, tokens, prompt=(4, 5)):
    params = {"max_tokens": tokens, "ignore_eos": True, "logprobs": True, "seed": 1}
    return asyncio.create_task(server.generate("id", list(prompt), params))


async def started(server):
    while not any(request.token_ids for request in server.scheduler.running):
        await asyncio.sleep(0)


@pytest.mark.parametrize("is_running", [False, True])
def test_a_cancelled_request_leaves_the_batch_and_disturbs_no_other(server, is_running):
    async def run():
        alone, cancelled, other = await ask(server, 12), ask(server, 200, (6, 7)), ask(server, 12)
        await (started(server) if is_running else asyncio.sleep(0))
        cancelled.cancel()
        return alone, await other, await ask(server, 12)

    alone, other, later = asyncio.run(asyncio.wait_for(run(), 60))
    assert alone.token_ids == other.token_ids == later.token_ids and later.stop_reason == "completed"
    assert not server.scheduler.busy and server.scheduler.computed_tokens < 100


def test_new_weights_end_each_request_with_the_tokens_of_the_old_ones(server):
    async def run():
        running = ask(server, 200)
        await started(server)
        zeros = [(name, torch.zeros_like(values)) for name, values in server.scheduler.model.state_dict().items()]
        await server.load_weights(zeros, 1, None)
        return await running, await ask(server, 3)

    old, new = asyncio.run(run())
    uniform = pytest.approx(-torch.tensor(server.scheduler.model.config.vocab_size).log().item())
    assert (old.stop_reason, old.extra_fields["global_steps"], new.extra_fields["global_steps"]) == ("aborted", None, 1)
    assert old.log_probs and uniform not in old.log_probs and new.log_probs == [uniform] * 3


def test_a_bad_request_fails_alone_and_a_failed_step_is_survived(server):
    async def run():
        bad, good = await asyncio.gather(ask(server, 2, (999,)), ask(server, 2), return_exceptions=True)
        assert "holds ids" in str(bad) and len(good.token_ids) == 2
        with (
            server.scheduler.model.lm_head.register_forward_hook(lambda *_: 1 / 0),
            pytest.raises(TimError, match="engine failed"),
        ):
            await ask(server, 2)
        assert (await ask(server, 2)).token_ids == good.token_ids

    asyncio.run(run())


def test_callers_hear_of_a_device_that_fails_for_good(server, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error")

    monkeypatch.setattr(server.scheduler.runner, "run", fail)
    monkeypatch.setattr(server.scheduler.runner, "release", fail)

    async def run():
        for _ in range(2):
            with pytest.raises(TimError, match="engine failed: CUDA error"):
                await asyncio.wait_for(ask(server, 2), 10)

    asyncio.run(run())
