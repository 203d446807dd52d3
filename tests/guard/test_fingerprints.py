import itertools
import math
import pickle
import struct
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import synced
from benchmarks.gpu.shapes import Shape
from tests.align.models import tiny
from tim_plugin import SyncCheck, TimError, fingerprint
from tim_plugin.guard.weights import device_sums, fused_sums, host_sums, sums
from tim_plugin.guard.weights.fingerprints import Fingerprint

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
MANY = Shape(32, 16, 16, 1, 2, 1, 16, experts=32)


def hash_of(value):
    high, low = struct.unpack(">hH", struct.pack(">f", value))
    bits = high + (low << 16)
    return 2 * bits**2 + bits


@contextmanager
def in_torch(chunk=1 << 17):
    """As on a GPU, or with no compiler."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host_sums, "_kernel", lambda: None)
        patch.setattr(device_sums, "_CPU_CHUNK", chunk)
        patch.setattr(device_sums, "WAITING", chunk)
        yield


@contextmanager
def in_c(_=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused_sums, "sums_for", None)
        yield


def reference(matrix, blocks, segments):
    """The fields of `Sums`, in Python's whole numbers."""
    cells = [
        (row, column, hash_of(each)) for row, line in enumerate(matrix.tolist()) for column, each in enumerate(line)
    ]
    runs = [[size // math.gcd(size, blocks)] * math.gcd(size, blocks) for size in matrix.shape]
    fields = [[sum(cell[axis] * cell[2] for cell in cells) for axis in (0, 1)]]
    for axis, sizes in ((0, runs[0]), (1, runs[1]), (0, segments)):
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        fields.append([sum(cell[2] for cell in cells if start <= cell[axis] < end) for start, end in edges])
    return [[each % 2**32 for each in field] for field in fields]


@pytest.mark.parametrize("path", [in_c, in_torch])
@settings(deadline=None, max_examples=40)
@given(
    st.integers(0, 2**32),
    st.tuples(st.integers(1, 3), st.integers(1, 8), st.integers(2, 40)),
    st.sampled_from(DTYPES),
    st.lists(st.sampled_from(DTYPES[:2]), unique=True),
    st.integers(1, 2000),
)
def test_the_sums_equal_those_of_python_s_whole_numbers(path, seed, size, own, dtypes, chunk):
    (count, half, width), generator = size, torch.Generator().manual_seed(seed)
    stack = torch.randn(count, 2 * half + 1, width + 3, generator=generator).to(own)[:, 1:, 3:]
    with path(chunk):
        found = fingerprint({"experts.gate_up_proj": stack}, dtypes).entries["experts.gate_up_proj"]
    for dtype in (own, *dtypes):
        fields = found.sums[str(dtype).removeprefix("torch.")]
        for index, matrix in enumerate(stack.to(dtype)):
            assert [field[index].tolist() for field in fields] == reference(matrix, 16 if dtypes else 1, [half, half])
    places = [(place * 2 * half // 16, place * 7919 % width) for place in range(1, 16, 2)]
    assert found.sample.tolist() == [[matrix[place].item() for place in places] for matrix in stack.bfloat16()]


def every_value(dtype):
    """Each of 16 bits. In float32, each of those two types, the ties between them, and their neighbours."""
    if dtype != torch.float32:
        return torch.arange(1 << 16).to(torch.int16).view(dtype)
    words = torch.cat([every_value(each).float() for each in DTYPES[:2]]).view(torch.int32)
    ties = torch.cat(
        [words + (1 << 15), words + (1 << 12), ((torch.arange(-1024, 1024) + 0.5) / 2**24).view(torch.int32)]
    )
    return torch.cat([words, ties - 1, ties, ties + 1]).view(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_rounds_as_torch_does_and_leaves_it_nans_and_overflows(dtype):
    values = every_value(dtype)
    usual = {"w": values[values.abs() < 2**15].repeat(6, 1).T.contiguous()}  # enough for several threads
    with in_c():
        taken = fingerprint(usual).to_bytes()
    odd = [{"w": torch.tensor([1, each]).to(dtype)} for each in (torch.nan, torch.inf, -65520, 3e38)]
    others = [fingerprint(each).to_bytes() for each in odd]
    with in_torch():
        assert [fingerprint(each).to_bytes() for each in (usual, *odd)] == [taken, *others]


def test_turned_tensors_and_experts_sent_one_by_one_get_the_same_sums_in_torch():
    weights = synced.packed(MANY, torch.randn)
    with in_c():
        expected = fingerprint(synced.one_by_one(weights)).to_bytes()
    turned = {name: each.mT.contiguous().mT if each.dim() > 1 else each for name, each in weights.items()}
    assert fingerprint(synced.one_by_one(turned)).to_bytes() == expected
    with in_torch(300):
        assert fingerprint(synced.one_by_one(weights)).to_bytes() == expected


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_machine_with_no_working_compiler_has_no_kernel_and_no_error(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    assert host_sums.load() is None


def test_a_damaged_library_is_built_again_and_a_sound_one_is_not(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert host_sums.load()
    [built] = (tmp_path / "tim-plugin").iterdir()
    with monkeypatch.context() as patch:
        patch.setenv("CC", "false")
        assert host_sums.load()
        built.unlink()  # it is mapped, so it must not be written to
        built.write_bytes(b"damaged")
        assert host_sums.load() is None
    assert host_sums.load() and built.read_bytes() != b"damaged"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8])
def test_no_two_values_share_a_hash(dtype):
    values = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)
    values = values[~values.float().isnan()]
    assert len(sums.hashes(values).unique()) == len(values)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_single_wrong_bit_shows(dtype):
    sent = torch.tensor([[2.0, 0.0, -0.37], [1.0, 1e-3, 5.01]], dtype=dtype)
    for bit in range(sent.numel() * dtype.itemsize * 8):
        held = sent.clone()
        held.view(torch.uint8).view(-1)[bit // 8] ^= 1 << bit % 8
        assert SyncCheck()(fingerprint({"w": sent}), fingerprint({"w": held})).findings, bit


def test_it_is_small_survives_pickle_and_text_and_leaves_the_weights_alone():
    model = tiny(hidden_size=256, moe_intermediate_size=256)
    before = {name: values.clone() for name, values in model.state_dict().items()}
    taken = fingerprint(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert len(pickle.dumps(taken)) < sum(values.nbytes for values in before.values()) / 100
    for copy in (pickle.loads(pickle.dumps(taken)), Fingerprint.from_text(taken.to_text())):
        assert SyncCheck()(copy, taken).verified == SyncCheck()(taken, copy).verified == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fingerprint(tiny().parameters()), "pairs of a name and a tensor"),
        (lambda: fingerprint({"w": torch.empty(2, device="meta")}), "w is on the meta device"),
        (lambda: Fingerprint.from_bytes(b"{}"), "another format"),
        (lambda: SyncCheck()(fingerprint({}), []), "one for each of the ranks"),
        (lambda: SyncCheck()(tiny(), [fingerprint({})]), "a fingerprint of what was sent"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(TimError, match=message):
        call()
