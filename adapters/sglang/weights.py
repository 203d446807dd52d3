"""More actions for SGLang's `check_weights` request: the guard's fingerprints, the live diagnosis and the self-test."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tim_adapters.patch import Original, patch
from tim_adapters.sglang.memory import Memory

ACTION = "tim_fingerprint"
# The same, after the copies that follow it as JSON have been derived again.
REFRESH = f"{ACTION}:"
# Followed by the request.
LIVE = "tim_live:"
WITNESS = "tim_witness:"
# SGLang puts this between the messages of its data-parallel groups.
_SEPARATOR = " | "
# The requests that put the engine to sleep or sync it. By the first, it has warmed up and captured its graphs.
_ENDS_THE_START = ("ReleaseMemoryOccupation", "UpdateWeight")
_GATHERS = "do_tensor_parallel_all_gather_dp_attn"


def install() -> None:
    _add_action.install_on_import()


def ranks_in(message: str) -> list[str]:
    """Returns each rank's part of the answer to either action."""
    return [part for part in message.split(_SEPARATOR) if part]


@patch("sglang.srt.managers.scheduler:Scheduler.init_request_dispatcher", expects=())
def _add_action(original: Original, scheduler: Any) -> None:
    """`guard`, through `TIM_SGLANG=1`: actions for `check_weights` that read each rank's weights and activations."""
    from sglang.srt.managers.io_struct import CheckWeightsReqInput, CheckWeightsReqOutput

    original(scheduler)
    dispatch = scheduler._request_dispatcher
    is_at_start = True
    memory = Memory(dispatch)

    # SGLang's own handler and its payload change with most releases. The request and the message do not.
    def answer(request: object) -> object:
        nonlocal is_at_start
        if is_at_start and type(request).__name__.startswith(_ENDS_THE_START):
            is_at_start = False
            _record_start(scheduler.tp_worker.model_runner)
        if not (isinstance(request, CheckWeightsReqInput) and request.action.startswith((ACTION, LIVE, WITNESS))):
            return memory.dispatch(request)
        if request.action.startswith(LIVE):
            own = _live(scheduler, request.action)
        elif request.action.startswith(WITNESS):
            own = _witness(scheduler.tp_worker.model_runner.model, request.action)
        else:
            own = _read(scheduler.tp_worker.model_runner, request.action)
        return CheckWeightsReqOutput(**_reply(scheduler, *own))

    scheduler._request_dispatcher = answer


def _record_start(runner: Any) -> None:
    from tim_plugin.guard.weights.start import record_start
    from tim_plugin.log import logger

    try:
        record_start(runner.model, _has_graphs(runner))
    except Exception as error:  # it would end the server
        logger.warning("The guard will not compare this engine with its state at start-up: %r", error)


def _has_graphs(runner: Any) -> bool:
    graphs = getattr(runner, "decode_cuda_graph_runner", None) or getattr(runner, "graph_runner", None)
    return graphs is not None and graphs is not getattr(runner, "eager_runner", None)


def _balances_experts(arguments: Any) -> bool:
    is_placed_by_user = getattr(arguments, "init_expert_location", "trivial") != "trivial"
    return is_placed_by_user or any(getattr(arguments, name, 0) for name in ("enable_eplb", "ep_num_redundant_experts"))


def _read(runner: Any, action: str) -> tuple[bool, str]:
    from tim_plugin.guard.weights.fingerprints import of_engine
    from tim_plugin.guard.weights.refresh import refresh_copies

    try:
        if action.startswith(REFRESH):
            refresh_copies(runner.model, json.loads(action.removeprefix(REFRESH)))
        return True, of_engine(
            runner.model, _adapter(runner), _balances_experts(getattr(runner, "server_args", None))
        ).to_text()
    except Exception as error:  # it would end the server, and leave the other ranks waiting
        return False, repr(error)


def _live(scheduler: Any, action: str) -> tuple[bool, str]:
    from tim_plugin.doctor.live import in_engine

    model = scheduler.tp_worker.model_runner.model
    group = scheduler.tp_worker.model_runner.tp_group
    place = in_engine.RankInGroup(group.first_rank, group.rank_in_group)
    processors = [module for module in model.modules() if hasattr(module, "logprobs_chunk_size")]
    # SGLang scores a prompt in one piece where data-parallel attention gathers all groups' tokens for the head.
    gathers = any(getattr(module, _GATHERS, False) for module in processors)
    # An adapter on the head plans its blocks by SGLang's own setting.
    has_adapted_head = hasattr(getattr(model, "lm_head", None), "set_lm_head_pass")
    if processors and not gathers and not has_adapted_head:
        blocks = partial(_scoring_in_blocks, processors)
    else:
        blocks = None
    return True, in_engine.answer(model, action.removeprefix(LIVE), place, blocks).replace("|", r"\u007c")


def _witness(model: Any, action: str) -> tuple[bool, str]:
    from tim_plugin.guard.weights.start import accept_buffers
    from tim_plugin.serve import witness

    return True, witness.answer(model, action.removeprefix(WITNESS), accept_buffers).replace("|", r"\u007c")


@contextmanager
def _scoring_in_blocks(processors: list[Any]) -> Iterator[None]:
    from tim_plugin.align.shadow import shadowed
    from tim_plugin.doctor.live.sides import SCORED_BLOCK

    with ExitStack() as stack:
        for processor in processors:
            stack.enter_context(shadowed(processor, "enable_logprobs_chunk", True))
            stack.enter_context(shadowed(processor, "logprobs_chunk_size", SCORED_BLOCK))
        yield


def _reply(scheduler: Any, succeeded: bool, text: str) -> dict[str, object]:
    """Under data-parallel attention, a rank of each group replies. Only the first of all brings the ranks' texts."""
    from torch.distributed import get_rank

    ranks, successes, texts = zip(*_gather(scheduler, (get_rank(), succeeded, text)), strict=True)
    return {"success": all(successes), "message": _SEPARATOR.join(texts) if ranks[0] == get_rank() else ""}


def _gather(scheduler: Any, own: object) -> list[Any]:
    import torch.distributed
    from sglang.srt.distributed import communication_op

    if hasattr(communication_op, "control_request_all_gather_object"):  # from 1.0
        return communication_op.control_request_all_gather_object(own)
    ranks: list[Any] = [None] * torch.distributed.get_world_size(scheduler.tp_cpu_group)
    torch.distributed.all_gather_object(ranks, own, group=scheduler.tp_cpu_group)
    return ranks


def _adapter(runner: Any) -> Iterator[tuple[str, Any]]:
    for adapter in getattr(getattr(runner, "lora_manager", None), "loras", {}).values():
        for layer in adapter.layers:
            yield from layer.weights.items()
