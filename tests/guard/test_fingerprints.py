import pickle
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from tests.align.models import tiny
from tim_plugin import SyncCheck, TimError, fingerprint
from tim_plugin.guard.weights import sums
from tim_plugin.guard.weights.fingerprints import Fingerprint

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def hash_of(value):
    high, low = struct.unpack(">hH", struct.pack(">f", value))
    bits = high + (low << 16)
    return 2 * bits**2 + bits


@given(st.integers(0, 2**32), st.integers(2, 20), st.integers(2, 20), st.sampled_from(DTYPES), st.integers(1, 500))
def test_the_sums_equal_those_of_python_s_whole_numbers(seed, height, width, dtype, chunk):
    values = torch.randn(width, height, generator=torch.Generator().manual_seed(seed)).T
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sums, "_CPU_CHUNK", chunk)
        found = fingerprint({"w": values}).entries["w"].sums[str(dtype).removeprefix("torch.")]
    rows = values.to(dtype).tolist()
    cells = [(row, column, hash_of(value)) for row in range(height) for column, value in enumerate(rows[row])]
    assert found.total == sum(each for *_, each in cells) % 2**32
    assert found.moments.tolist() == [[sum(cell[axis] * cell[2] for cell in cells) % 2**32 for axis in (0, 1)]]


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


def test_it_is_small_survives_pickle_and_json_and_leaves_the_weights_alone():
    model = tiny(hidden_size=256, moe_intermediate_size=256)
    before = {name: values.clone() for name, values in model.state_dict().items()}
    taken = fingerprint(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert len(pickle.dumps(taken)) < sum(values.nbytes for values in before.values()) / 100
    for copy in (pickle.loads(pickle.dumps(taken)), Fingerprint.from_json(taken.to_json())):
        assert SyncCheck()(copy, taken).verified == SyncCheck()(taken, copy).verified == 1


def test_each_element_is_hashed_once_and_the_sums_leave_the_device_together(monkeypatch):
    model, hashed, calls, hashes = tiny(dtype=torch.bfloat16), [], [], sums.hashes
    monkeypatch.setattr(sums, "hashes", lambda values: hashed.append(values.numel()) or hashes(values))

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **kwargs or {})

    with Watch():
        fingerprint(model.named_parameters(), dtypes=())
    assert sum(hashed) == sum(weight.numel() for weight in model.parameters())
    assert [name for name in calls if name in ("cpu", "item", "tolist", "__bool__", "__int__")] == ["cpu"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fingerprint(tiny().parameters()), "pairs of a name and a tensor"),
        (lambda: fingerprint({"w": torch.empty(2, device="meta")}), "w is on the meta device"),
        (lambda: SyncCheck()(fingerprint({}), []), "one for each of the ranks"),
        (lambda: SyncCheck()(tiny(), [fingerprint({})]), "a fingerprint of what was sent"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(TimError, match=message):
        call()
