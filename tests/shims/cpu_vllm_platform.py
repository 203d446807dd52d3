"""Selects vLLM's own CPU platform, which it otherwise picks only in a wheel compiled for the CPU."""


def install(platforms):
    platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}
