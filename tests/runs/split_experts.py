"""Imported by veRL in every process of a test run. Sends the experts one by one, as veRL does from 0.9 on."""

import wrapt


def one_by_one(weights):
    for name, tensor in weights:
        stem, _, projection = name.rpartition(".")
        if not stem.endswith(".experts"):
            yield name, tensor
            continue
        parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        for number, expert in enumerate(tensor):
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{stem}.{number}.{part}.weight", rows


@wrapt.when_imported("verl.workers.engine.fsdp.transformer_impl")
def _split(module):
    @wrapt.patch_function_wrapper(module.FSDPEngine, "get_per_tensor_param")
    def split(original, _engine, args, kwargs):
        weights, adapter = original(*args, **kwargs)
        return one_by_one(weights), adapter
