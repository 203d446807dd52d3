"""Newer SGLang imports its compiled kernels even on a CPU.

Those for a chain of drafts are here in plain torch. Any other name imports, and fails if it is called.
"""

import importlib.abc
import importlib.util
import sys
import types

import torch


def _assign_slots(requests, table, starts, ends, slots, _width):
    for request, start, end, own in zip(requests, starts, ends, slots.split((ends - starts).tolist()), strict=True):
        table[request, start:end] = own


def _read_slots(requests, table, starts, ends, slots, _width):
    slots[:] = torch.cat([table[request, a:b] for request, a, b in zip(requests, starts, ends, strict=True)])


def _read_draft_slots(requests, table, lengths, slots, width, branches, steps):
    _read_slots(requests, table, lengths, lengths + branches * steps, slots, width)


def _build_chain(_parents, _scores, lengths, _mask, positions, index, child, sibling, branches, _steps, tokens, _mode):
    if branches != 1:
        raise NotImplementedError("this shim has no trees")
    steps = torch.arange(tokens)
    positions[:] = (lengths[:, None] + steps).flatten()
    index[:] = torch.arange(index.numel()).view_as(index)
    child[:], sibling[:] = (steps + 1).where(steps < tokens - 1, -1), -1


def _verify_chain(*, predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    accept_token_num[:] = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    kept = torch.arange(candidates.size(1)) <= accept_token_num[:, None]
    accept_index[:] = retrive_index.where(kept, -1)
    predicts[retrive_index[kept]] = target_predict[kept].to(predicts.dtype)


def _last_accepted(tokens, counts, last, stride):
    last[:] = tokens.view(-1, stride).gather(1, counts.long()[:, None] - 1)[:, 0]


def _stay(_pointers, _strides, targets, sources):
    if not torch.equal(targets, sources):  # as in the warm-up
        raise NotImplementedError("this shim moves nothing in the cache")


_KERNELS = {
    "copy_all_layer_kv_cache_cpu": _stay,
    "assign_req_to_token_pool_cpu": _assign_slots,
    "assign_extend_cache_locs_cpu": _read_slots,
    "assign_draft_cache_locs_contiguous_cpu": _read_draft_slots,
    "build_tree_kernel_efficient_cpu": _build_chain,
    "verify_tree_greedy_cpu": _verify_chain,
    "fill_bonus_tokens_cpu": _last_accepted,
}


class Names(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*_, **__):
            raise NotImplementedError(f"{self.__name__}.{name} is a compiled kernel, for which there is no shim")

        return _KERNELS.get(name, absent)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        # SGLang has its own stand-in for the scalar types.
        if name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return importlib.util.spec_from_loader(name, self, is_package=True)

    def create_module(self, spec):
        return Names(spec.name)

    def exec_module(self, module):
        pass


def install(_kernels):
    sys.meta_path.append(_Finder())
