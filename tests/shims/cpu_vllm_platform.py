"""Selects vLLM's own CPU platform, which it otherwise picks only in a wheel compiled for the CPU."""


def install(platforms):
    platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}
    # veRL 0.8 asks for this, which only a GPU has.
    platforms.Platform.get_device_uuid = classmethod(lambda _, device_id=0: f"CPU-{device_id}")
