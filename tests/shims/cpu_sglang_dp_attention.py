"""What SGLang's data-parallel attention lacks on a CPU: a Triton kernel, two collectives and a length for padding."""


def _copy_rows(target, source, dim, offset, size, is_offset_in_source):
    rows = slice(int(offset), int(offset) + int(size))
    if is_offset_in_source:
        target[: int(size)] = source[rows]
    else:
        target[rows] = source[: int(size)]


def install(module):
    if hasattr(module, "memcpy_triton"):
        module.memcpy_triton = _copy_rows
        group = module.GroupCoordinator
        group.all_gather_into_tensor = group._all_gather_into_tensor
        group.reduce_scatter_tensor = group._reduce_scatter_tensor
    else:
        module.AttentionBackend.get_cuda_graph_seq_len_fill_value = lambda self: 1
