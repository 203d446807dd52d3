"""Changes, on a training rank, what veRL's next sync exports. Every rank has to get the same calls."""

from collections.abc import Iterable
from typing import Any

from tim_adapters.patch import Original, patch
from tim_adapters.verl import compat
from tim_plugin.align.shadow import shadowed


def send_everything(process: Any) -> None:
    """The next sync has the base weights beside an adapter, and whole tensors in place of a delta."""
    _set_started(process, False)


def send_as_usual(process: Any) -> None:
    _set_started(process, True)


def _set_started(process: Any, is_started: bool) -> None:
    worker = compat.actor_worker(process)
    transport = getattr(worker, "checkpoint_engine", None)
    if hasattr(transport, "_shard_seeded"):
        transport._shard_seeded = is_started  # type: ignore[union-attr]
    worker.base_sync_done = is_started


def export_after_deltas(process: Any) -> None:
    _export_whole.install(on=compat.actor_worker(process).checkpoint_engine)


def stop_exporting(process: Any) -> None:
    _export_whole.uninstall(on=compat.actor_worker(process).checkpoint_engine)


@patch(f"{compat.TRANSPORT}.send_weights", expects=("global_steps",))
async def _export_whole(original: Original, backend: Any, *args: object, **kwargs: object) -> object:
    """`guard`, under `delta_sharded`: gathers each tensor once after a delta, for the first rank's fingerprint."""
    export = backend.get_per_tensor_param
    has_exported = False

    def noted(*args: object, **kwargs: object) -> tuple[Iterable[object], object]:
        nonlocal has_exported
        has_exported = True
        return export(*args, **kwargs)

    with shadowed(backend, "get_per_tensor_param", noted):
        metrics = await original(backend, *args, **kwargs)
    if not has_exported:
        for _ in export()[0]:
            pass
    return metrics
