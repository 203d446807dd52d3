import itertools
import math
import pickle
import struct
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

from tests.align.models import tiny
from tests.fixtures import synced
from tests.fixtures.shapes import Shape
from tim_plugin import SyncCheck, TimError, fingerprint
from tim_plugin.guard.weights import device_sums, sums
from tim_plugin.guard.weights.collector import Collector
from tim_plugin.guard.weights.fingerprints import Fingerprint

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
MANY = Shape(32, 16, 16, 1, 2, 1, 16, experts=32)


def hash_of(value):
    high, low = struct.unpack(">hH", struct.pack(">f", value))
    bits = high + (low << 16)
    return 2 * bits**2 + bits


@contextmanager
def in_chunks(chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_sums, "_CPU_CHUNK", chunk)
        patch.setattr(device_sums, "WAITING", chunk)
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


@settings(deadline=None, max_examples=40)
@given(
    st.integers(0, 2**32),
    st.tuples(st.integers(1, 3), st.integers(1, 8), st.integers(2, 40)),
    st.sampled_from(DTYPES),
    st.lists(st.sampled_from(DTYPES[:2]), unique=True),
    st.integers(1, 2000),
)
def test_the_sums_equal_those_of_python_s_whole_numbers(seed, size, own, dtypes, chunk):
    (count, half, width), generator = size, torch.Generator().manual_seed(seed)
    stack = torch.randn(count, 2 * half + 1, width + 3, generator=generator).to(own)[:, 1:, 3:]
    with in_chunks(chunk):
        found = fingerprint({"experts.gate_up_proj": stack}, dtypes).entries["experts.gate_up_proj"]
    for dtype in (own, *dtypes):
        fields = found.sums[str(dtype).removeprefix("torch.")]
        for index, matrix in enumerate(stack.to(dtype)):
            assert [field[index].tolist() for field in fields] == reference(matrix, 16 if dtypes else 1, [half, half])
    places = [(place * 2 * half // 16, place * 7919 % width) for place in range(1, 16, 2)]
    assert found.sample.tolist() == [[matrix[place].item() for place in places] for matrix in stack.bfloat16()]


def copies(pairs):
    return [(name, values.clone()) for name, values in pairs]


def test_turned_tensors_and_views_of_packed_experts_get_the_sums_of_their_copies():
    weights = synced.packed(MANY, torch.randn)
    expected = fingerprint(copies(synced.one_by_one(weights))).to_bytes()
    turned = {name: each.mT.contiguous().mT if each.dim() > 1 else each for name, each in weights.items()}
    assert fingerprint(synced.one_by_one(turned)).to_bytes() == expected
    with in_chunks(300):
        assert fingerprint(synced.one_by_one(weights)).to_bytes() == expected
    with torch.inference_mode():
        assert fingerprint(synced.one_by_one(dict(copies(weights.items())))).to_bytes() == expected


def interleaved():
    stacks = {"gate": torch.randn(6, 4, 8), "up": torch.randn(6, 4, 8)}
    for expert in range(6):
        yield from ((f"experts.{expert}.{name}", stack[expert]) for name, stack in stacks.items())


def refilled(used=3):
    """Through `data`, as a collective writes: torch counts no change."""
    buffer = torch.empty(3, 4, 8)
    for expert in range(12):
        if expert % used == 0:
            buffer.data.normal_()
        yield f"experts.{expert}.up", buffer[expert % used]


def filled_as_it_goes():
    buffer = torch.zeros(12, 4, 8)
    for expert in range(12):
        yield f"experts.{expert}.up", buffer[expert].normal_()


def out_of_step():
    buffer = torch.randn(6, 8, 8)
    yield from ((f"experts.{expert}.up", buffer[expert, 1:5]) for expert in range(6))


@pytest.mark.parametrize(
    ("sender", "most_read"),
    [(interleaved, 12), (refilled, 12), (lambda: refilled(2), 13), (filled_as_it_goes, 23), (out_of_step, 18)],
)
def test_experts_are_summed_as_they_were_when_sent_and_none_is_read_often(sender, most_read):
    torch.manual_seed(0)
    expected = fingerprint(copies(sender())).to_bytes()
    torch.manual_seed(0)
    add = device_sums.DeviceSums.add
    with mock.patch.object(device_sums.DeviceSums, "add", autospec=True, side_effect=add) as spy:
        assert fingerprint(sender()).to_bytes() == expected
    assert sum(len(call.args[1]) for call in spy.call_args_list) <= most_read


def test_a_packed_tensor_is_freed_as_soon_as_its_experts_are_sent():
    collector = Collector([torch.bfloat16])
    packed = torch.randn(3, 4, 8)
    storage = StorageWeakRef(packed.untyped_storage())
    collector.add("experts.0.up", packed[0])
    del packed
    assert storage.expired()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8])
def test_no_two_values_share_a_hash(dtype):
    values = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)
    hashes = sums.hashes(values)[~values.float().isnan()]
    assert len(hashes.unique()) == len(hashes)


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
