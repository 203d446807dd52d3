"""vLLM's CPU worker, with the sleep and the decode graphs of a GPU's."""

import cpu_vllm_kernels
import gpu_vllm_graphs
import gpu_vllm_sleep


def install(cpu_worker):
    for shim in (cpu_vllm_kernels, gpu_vllm_sleep, gpu_vllm_graphs):
        shim.install(cpu_worker)
