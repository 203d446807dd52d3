"""Under the overlap schedule, SGLang counts on `to("cpu")` to copy a batch's routes before the next overwrites them."""


def install(_routed_experts):
    from sglang.srt.state_capturer.base import TopkCaptureOutput

    def copy_to_cpu(output):
        output.out_cache_loc = output.out_cache_loc.clone()
        output.topk = output.topk.clone()

    TopkCaptureOutput.copy_to_cpu = copy_to_cpu
