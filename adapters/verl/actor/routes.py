"""Reads a micro-batch's routes for any backend. An id out of range would end a GPU's process, so all are checked."""

from contextlib import suppress

import torch
from tensordict import TensorDict
from torch import Tensor

from tim_adapters.verl.actor.features import Features
from tim_adapters.verl.fields import ROUTES_FIELD
from tim_plugin import TimError
from tim_plugin.data.routes import RouteLayout, as_routes, bad_sites, check_experts, pad_routes, signed

ROUTES = "routing_replay"
_NAME = "a batch's routes"


def read_routes(micro_batch: TensorDict, layout: RouteLayout, features: Features) -> Tensor:
    """The result is signed, [tokens of all rows, MoE layers, top-k].

    Under a fallback, a row with unusable routes has none.
    """
    ids = micro_batch["input_ids"]
    given = micro_batch.get(ROUTES_FIELD, None)
    if given is None:
        message = (
            "routing_replay is on, but a batch reached the actor with no routed_experts. "
            "Have the trainer pass that field on, or switch routing_replay off"
        )
        features.skip(ROUTES, TimError(message))
        return _no_routes(ids.values(), layout)
    if given.is_nested and given.values().shape == (len(ids.values()), *_site(layout)):
        with suppress(TimError):  # the rows are then read one by one, which says what is wrong with which
            routes = _signed(given.values(), layout)
            # The only wait for the device.
            if not (bad_sites(routes, layout).any() | (given.offsets() != ids.offsets()).any()):
                return routes
    rows = []
    for routes, row in zip(given.unbind(), ids.unbind(), strict=True):
        try:
            rows.append(_checked(routes, len(row), layout))
        except TimError as error:
            features.skip(ROUTES, error)
            rows.append(_no_routes(row, layout))
    return torch.cat(rows)


def _checked(routes: Tensor, tokens: int, layout: RouteLayout) -> Tensor:
    site = _site(layout)
    if routes.shape[1:] != site or len(routes) not in (tokens - 1, tokens):  # the last token needs none
        raise TimError(f"{_NAME} are shaped {list(routes.shape)}; expected {[tokens, *site]}")
    routes = _signed(routes, layout)
    check_experts(routes, layout, _NAME)
    return routes if len(routes) == tokens else pad_routes(routes, tokens)


def _signed(routes: Tensor, layout: RouteLayout) -> Tensor:
    routes = signed(as_routes(routes, _NAME), layout)
    if layout.top_k == 1:
        return routes
    return routes.masked_fill((routes == 0).all(-1, keepdim=True), -1)  # the rows that veRL pads a batch with


def _site(layout: RouteLayout) -> tuple[int, int]:
    return len(layout.moe_layers), layout.top_k


def _no_routes(ids: Tensor, layout: RouteLayout) -> Tensor:
    return ids.new_full((len(ids), *_site(layout)), -1, dtype=torch.int8)
