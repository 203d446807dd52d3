import base64
import io
import warnings

import numpy as np
import pytest
import torch

from tests.align.models import random_routes
from tim_plugin import TimError, TimWarning
from tim_plugin.data.route_codec import decode_routes, decode_sglang_routes, encode_routes
from tim_plugin.data.routes import RouteLayout, merge_routes, signed, validate_routes

LAYOUT = RouteLayout(moe_layers=(1, 3), layers=4, experts=8, top_k=2)
MASK = [0, 0, 1, 1, 1]
ROUTES = random_routes(LAYOUT, 1, 4)[0]
EXPECTED = [*ROUTES.tolist(), [[-1, -1], [-1, -1]]]


def with_dense_layers(routes):
    full = np.zeros((len(routes), 4, 2), np.int32)
    full[:, [1, 3]] = routes.numpy()
    return full


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    "routes",
    [ROUTES, ROUTES.tolist(), EXPECTED, torch.cat([ROUTES, ROUTES[:1] * 0]).short(), with_dense_layers(ROUTES)],
    ids=["no last row", "lists", "last row -1", "last row zero", "rows for dense layers"],
)
def test_each_engines_form_gives_the_same_routes(routes):
    result = validate_routes(routes, LAYOUT, MASK)
    assert result.tolist() == EXPECTED
    assert result.dtype == torch.int8


def test_a_padding_row_routes_live_and_is_not_modified():
    routes = torch.zeros(2, 4, 2, dtype=torch.int16)
    assert (validate_routes(routes, LAYOUT, [0, 0]) == -1).all()
    assert not routes.any()


def test_tool_output_after_the_last_sampled_token_needs_no_routes():
    assert validate_routes(ROUTES, LAYOUT, [*MASK, 0, 0]).tolist() == EXPECTED + EXPECTED[-1:] * 2


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (None, "returned no routes"),
        (ROUTES * 0, "all zero"),
        (ROUTES.index_fill(0, torch.tensor(2), 0), r"hold \[0, 0\] at \[2, 0\]"),
        (ROUTES.index_fill(0, torch.tensor(2), -1), "missing for 1 tokens, first at position 2"),
        (ROUTES + 256, "from 0 to 7"),
        (ROUTES[:3], "3 rows for 5 tokens"),
        (ROUTES.repeat(2, 1, 1), "8 rows for 5 tokens"),
        (ROUTES[:, :1], r"expected \[tokens, 2 or 4, 2\]"),
        (ROUTES.float(), "integer"),
        ([[[1, 2]], [[1]]], "rectangular"),
    ],
)
def test_bad_routes_are_refused_with_their_source(routes, message):
    with pytest.raises(TimError, match=message) as error:
        validate_routes(routes, LAYOUT, MASK, "agent loop 'search'")
    assert "agent loop 'search'" in str(error.value)


def test_top_1_routes_may_be_zero_but_not_throughout():
    layout = RouteLayout((0, 1), 2, 8, 1)
    assert validate_routes(torch.zeros(4, 2, 1).long(), layout, MASK)[:4].eq(0).all()
    with pytest.raises(TimError, match="all zero"):
        validate_routes(torch.zeros(40, 2, 1).long(), layout, [0] + [1] * 40)


def test_a_row_repeated_over_64_positions_is_reported():
    routes, mask = random_routes(LAYOUT, 1, 100)[0], [0] + [1] * 100
    routes[10:73] = routes[10].clone()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        validate_routes(routes, LAYOUT, mask)
    routes[73] = routes[10]
    with pytest.warns(TimWarning, match="over 64 positions from 10"):
        validate_routes(routes, LAYOUT, mask)


@pytest.mark.parametrize(
    ("experts", "top_k", "size"), [(128, 2, 1), (129, 2, 1), (256, 2, 1), (255, 1, 1), (256, 1, 2), (257, 2, 2)]
)
def test_the_smallest_type_holds_the_last_expert_and_no_route(experts, top_k, size):
    layout, row = RouteLayout((0,), 1, experts, top_k), [experts - 1, 0][:top_k]
    engine = np.array([[row]], np.uint8 if experts <= 256 else np.uint16)
    stored = validate_routes(decode_routes(npy(engine)), layout, [0, 1])
    assert stored.element_size() == size
    assert signed(stored, layout).tolist() == [[row], [[-1] * top_k]]
    assert validate_routes(decode_routes(encode_routes(stored)), layout, [0, 1]).equal(stored)
    later = validate_routes([[[5, 6][:top_k]]] * 2, layout, [0, 0, 1])
    assert signed(merge_routes(stored, later), layout).tolist() == [[row], [[5, 6][:top_k]], [[-1] * top_k]]


def test_merging_refuses_a_shorter_continuation():
    with pytest.raises(TimError, match="cannot continue"):
        merge_routes(ROUTES, ROUTES[:2])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "int64"])
@pytest.mark.parametrize("order", "CF")
def test_npy_agrees_with_numpy_in_both_directions(dtype, order):
    array = np.asarray(with_dense_layers(ROUTES)[:3], dtype, order)
    decoded = decode_routes(npy(array))
    assert decoded.tolist() == array.tolist()
    loaded = np.load(io.BytesIO(base64.b64decode(encode_routes(decoded))))
    assert loaded.dtype == dtype
    assert loaded.tolist() == array.tolist()


@pytest.mark.parametrize(
    "text",
    [None, "", "not base64!", "AAAA", npy(ROUTES.numpy())[:-8], npy(np.zeros((1, 2, 2))), npy(np.full((1, 1, 1), {}))],
    ids=["null", "empty", "text", "bare", "cut", "floats", "pickled"],
)
def test_anything_but_an_integer_npy_is_refused(text):
    with pytest.raises(TimError, match="routes are not"):
        decode_routes(text)


def test_sglang_routes_take_their_shape_from_the_model():
    text = base64.b64encode(with_dense_layers(ROUTES).tobytes()).decode()
    assert validate_routes(decode_sglang_routes(text, LAYOUT, 4), LAYOUT, MASK).tolist() == EXPECTED
    with pytest.raises(TimError, match="128 bytes"):
        decode_sglang_routes(text, LAYOUT, 5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32])
def test_one_repeated_expert_is_found_wherever_it_is_in_a_long_row(dtype):
    layout, tokens = RouteLayout(tuple(range(6)), 6, experts=256, top_k=8), 6000
    # Neighbouring sites share experts, which is no repeat.
    routes = ((np.arange(tokens * 6)[:, None] + np.arange(8)) % 256).astype(dtype).reshape(tokens, 6, 8)
    mask, generator = [0] + [1] * tokens, np.random.default_rng(0)
    assert (validate_routes(routes, layout, mask)[:-1].numpy() == routes).all()
    for token in (0, 2730, 2731, tokens - 1, *generator.integers(tokens, size=20)):
        layer, (first, second), broken = generator.integers(6), generator.choice(8, 2, replace=False), routes.copy()
        broken[token, layer, first] = broken[token, layer, second]
        with pytest.raises(TimError, match=rf"at \[{token}, {layer}\]"):
            validate_routes(broken, layout, mask)
