"""Reads the checkpoint of a veRL run: `global_step_N`, or its folder `actor`."""

import re
from pathlib import Path

import torch
from torch import Tensor

from tim_plugin.errors import TimError
from tim_plugin.log import progress

_SHARD = re.compile(r"model_world_size_(\d+)_rank_(\d+)\.pt")
_SAVE_WHOLE = "Add hf_model to actor_rollout_ref.actor.checkpoint.save_contents, or use `python -m verl.model_merger`"


def _actor(name: str | Path) -> Path:
    return Path(name, "actor") if Path(name, "actor").is_dir() else Path(name)


def hugging_face_folder(name: str | Path) -> str | Path:
    """Returns a checkpoint's folder with its config and tokenizer. Any other model's name is returned as it is."""
    folders = [
        folder for folder in (_actor(name) / "model" / "huggingface", _actor(name) / "huggingface") if folder.is_dir()
    ]
    if folders and not Path(name, "config.json").exists():
        return folders[0]
    return name


def sharded_weights(name: str | Path) -> dict[str, Tensor] | None:
    """Returns the weights of a checkpoint whose Hugging Face folder lacks them."""
    actor = _actor(name)
    folder = hugging_face_folder(name)
    if folder == name or any(Path(folder).glob("*.safetensors")):
        return None
    shards = {(int(m[1]), int(m[2])): file for file in actor.iterdir() if (m := _SHARD.fullmatch(file.name))}
    if not shards:
        raise TimError(f"{actor} holds no FSDP shards, and Megatron's can be read only by Megatron. {_SAVE_WHOLE}")
    ranks = max(shards)[0]
    if missing := next((rank + 1 for rank in range(ranks) if (ranks, rank) not in shards), None):
        raise TimError(f"{actor} lacks model_world_size_{ranks}_rank_{missing - 1}.pt. Copy it from its node")
    states = [_read(shards[ranks, rank]) for rank in progress(range(ranks), "Reading shards", "file")]
    if any("lora_" in key for key in states[0]):
        raise TimError(f"{actor} holds a LoRA adapter among its shards. Pass the folder of the adapter itself")
    return {key: _whole(key, [state[key] for state in states]) for key in states[0]}


def _read(file: Path) -> dict[str, Tensor]:
    """The file is mapped, and with nothing unpickled but tensors and their places on a mesh."""
    import torch.distributed.tensor

    try:
        return dict(torch.load(file, "cpu", weights_only=True, mmap=True))
    except Exception as error:
        raise TimError(f"cannot read {file} as tensors ({str(error)[:120]!r}). {_SAVE_WHOLE}") from None


def _whole(key: str, parts: list[Tensor]) -> Tensor:
    """Joins the ranks' parts. The mesh's last dimension splits what its earlier ones leave."""
    mesh = getattr(parts[0], "device_mesh", None)
    placements = getattr(parts[0], "placements", ())
    if mesh is None:
        return parts[0]
    shape = parts[0].shape
    parts = [part._local_tensor for part in parts]  # type: ignore[attr-defined]
    for size, placement in reversed(list(zip(mesh.shape, placements, strict=True))):
        groups = [parts[start : start + size] for start in range(0, len(parts), size)]
        parts = [torch.cat(group, placement.dim) if placement.is_shard() else group[0] for group in groups]
    if parts[0].shape != shape or any(
        type(placement).__name__ not in ("Shard", "Replicate") for placement in placements
    ):
        raise TimError(f"the shards of {key}, placed as {placements}, do not make up one tensor. {_SAVE_WHOLE}")
    return parts[0]
