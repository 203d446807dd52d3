"""The CPU under veRL 0.8, which has no registry of platforms: its device functions give `CpuPlatform`'s answers."""

from tim_adapters.patch import Original, patch
from tim_adapters.verl.compat import DEVICE
from tim_adapters.verl.cpu.device import Device


def install() -> None:
    for change in (_module, _device_id, _backend, _resource):
        change.install()


@patch(f"{DEVICE}:get_torch_device", expects=())
def _module(_: Original) -> Device:
    """CPU platform on veRL 0.8: `torch.cpu`, with what veRL calls on `torch.cuda`."""
    return Device()


@patch(f"{DEVICE}:get_device_id", expects=())
def _device_id(_: Original) -> str:
    """CPU platform on veRL 0.8: a name, since `.to()` takes an integer for an accelerator."""
    return "cpu"


@patch(f"{DEVICE}:get_nccl_backend", expects=())
def _backend(_: Original) -> str:
    """CPU platform on veRL 0.8: gloo."""
    return "gloo"


@patch(f"{DEVICE}:get_resource_name", expects=())
def _resource(_: Original) -> str:
    """CPU platform on veRL 0.8: each rank takes a pretend GPU from Ray."""
    return "GPU"
