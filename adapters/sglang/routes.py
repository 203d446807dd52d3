"""Has a prefill server return the prompt's routes, as it does by itself from SGLang 0.5.22."""

from typing import Any

from tim_adapters.installed import installed_before
from tim_adapters.patch import Original, patch


def install() -> None:
    if installed_before("sglang", "0.5.22"):
        _collect_prompt_routes.install_on_import()


@patch(
    "sglang.srt.disaggregation.prefill:SchedulerDisaggregationPrefillMixin.process_disagg_prefill_inflight_queue",
    expects=(),
)
def _collect_prompt_routes(original: Original, scheduler: Any, *args: object, **kwargs: object) -> object:
    """Routes, through `TIM_SGLANG=1`: before 0.5.22, reads a prompt's routes while the prefill server has them."""
    for request in scheduler.disagg_prefill_inflight_queue:
        if request.return_routed_experts and request.routed_experts is None:
            if hasattr(scheduler, "batch_result_processor"):  # from 0.5.13
                scheduler.batch_result_processor._maybe_collect_routed_experts(request)
            else:
                scheduler.maybe_collect_routed_experts(request)
    return original(scheduler, *args, **kwargs)
