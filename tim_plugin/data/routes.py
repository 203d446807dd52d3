"""An engine's routes as data: validated, cut down to the MoE layers, and stored in the smallest type."""

import warnings
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tim_plugin.errors import TimError, TimWarning

# A run of this many identical rows is reported: it is what an engine's stale capture buffer looks like.
REPEAT_LIMIT = 64
# With top-1 routing a row of zeros is valid, so it takes this many sites, all zero, to call them filler.
_TOP_1_FILLER_SITES = 32
# Checked at a time, which stays in a core's own cache.
_BLOCK_SITES = 1 << 14


@dataclass(frozen=True)
class RouteLayout:
    """`moe_layers` numbers the decoder layer of each router, among `layers` in all."""

    moe_layers: tuple[int, ...]
    layers: int
    experts: int
    top_k: int

    @property
    def dtype(self) -> torch.dtype:
        """Returns the smallest type for the ids and "no route", which is a row of -1.

        uint8 wraps -1 to 255. That is no loss even with 256 experts, since a real row never repeats an id.
        """
        if self.experts <= 128:
            return torch.int8
        if self.experts <= (256 if self.top_k > 1 else 255):
            return torch.uint8
        return torch.int16 if self.experts <= 2**15 else torch.int32

    @property
    def token_bytes(self) -> int:
        return len(self.moe_layers) * self.top_k * self.dtype.itemsize


def validate_routes(routes: object, layout: RouteLayout, mask: ArrayLike, source: str = "the trajectory") -> Tensor:
    """Returns one trajectory's routes as an engine or veRL gives them, as [tokens, MoE layers, top-k] in
    `layout.dtype`.

    `mask` is 1 at each sampled token, prompt included and padding left out. Every token before the last sampled
    one needs a route. From there on, rows may be absent or filler, and become -1. `source` names the trajectory
    and its agent loop in errors.
    """
    mask = torch.as_tensor(mask)
    sampled = mask.nonzero()
    needed = int(sampled[-1]) if len(sampled) else 0
    if routes is None:
        raise TimError(
            f"{source} returned no routes, but routing_replay is on. "
            "Have the engine return routed experts and the agent loop pass them on, or switch routing_replay off"
        )
    name = f"the routes of {source}"
    routes = as_routes(routes, name)
    moe_layers = len(layout.moe_layers)
    if routes.dim() != 3 or routes.shape[1] not in (moe_layers, layout.layers) or routes.shape[2] != layout.top_k:
        layers = " or ".join(map(str, sorted({moe_layers, layout.layers})))
        raise TimError(f"{name} are shaped {list(routes.shape)}; expected [tokens, {layers}, {layout.top_k}]")
    if not needed <= len(routes) <= len(mask):
        raise TimError(
            f"{name} have {len(routes)} rows for {len(mask)} tokens; expected {needed} to {len(mask)}, prompt "
            "included. Cut and join routes together with the token ids"
        )
    if routes.shape[1] != moe_layers:
        routes = routes[:, list(layout.moe_layers)]

    head = routes[:needed].cpu().contiguous()
    if not _are_all_routed(head.numpy(), layout):
        _refuse(signed(head, layout), layout, name)
    tail = signed(routes[needed:], layout).clone()
    tail[(tail == 0).flatten(1).all(1)] = -1
    check_experts(tail, layout, name, needed)
    start, length = longest_repeat(head)
    if length >= REPEAT_LIMIT:
        warnings.warn(
            f"{name} repeat one row over {length} positions from {start}. Unless the text repeats one token there, "
            "the engine returned a stale buffer",
            TimWarning,
            stacklevel=2,
        )
    result = routes.new_empty(len(mask), *routes.shape[1:], dtype=layout.dtype)
    result[:needed] = routes[:needed]
    result[needed:] = pad_routes(tail, len(mask) - needed)
    return result


def _are_all_routed(routes: NDArray[np.integer], layout: RouteLayout) -> bool:
    """Returns whether every site holds distinct experts that the model has. A step has billions, so this only says yes
    or no.

    Flat blocks that fit the cache, in the narrowest type, are compared with themselves at each distance.
    """
    flat = routes.reshape(-1)
    k = layout.top_k
    if not len(flat):
        return True
    if k == 1 and len(flat) >= _TOP_1_FILLER_SITES and not flat.any():
        return False
    size = min(_BLOCK_SITES * k, len(flat))
    narrow = np.min_scalar_type(layout.experts - 1)
    in_one_site = {shift: np.tile(np.arange(k) < k - shift, size // k) for shift in range(1, k)}
    for start in range(0, len(flat), size):
        block = flat[start : start + size]
        if block.min() < 0 or int(block.max()) >= layout.experts:
            return False
        block = block.astype(narrow, copy=False)
        for shift, counts in in_one_site.items():
            same = block[shift:] == block[:-shift]
            if np.logical_and(same, counts[: len(same)], out=same).any():
                return False
    return True


def _refuse(routes: Tensor, layout: RouteLayout, name: str) -> NoReturn:
    """Say why the signed `routes` are not all routed."""
    if not routes.any():
        raise TimError(
            f"{name} are all zero, but a token's experts are distinct and vary. The engine's MoE kernel probably "
            "skips the router, where routes are captured: choose another MoE backend"
        )
    check_experts(routes, layout, name)
    missing = (routes[:, :, 0] < 0).any(1).nonzero()
    raise TimError(f"{name} are missing for {len(missing)} tokens, first at position {int(missing[0])}")


def longest_repeat(routes: Tensor) -> tuple[int, int]:
    """Returns the start and length of the longest run of identical rows in [tokens, layers, top-k]."""
    if not len(routes):
        return 0, 0
    rows = routes.cpu().flatten(1).numpy()
    edges = np.flatnonzero(np.concatenate([[True], (rows[1:] != rows[:-1]).any(1), [True]]))
    run = np.diff(edges).argmax()
    return int(edges[run]), int(edges[run + 1] - edges[run])


def pad_routes(routes: Tensor, tokens: int) -> Tensor:
    """Returns [rows, layers, top-k] lengthened to `tokens` rows with "no route"."""
    filler = torch.full((tokens - len(routes), *routes.shape[1:]), -1, dtype=torch.int8, device=routes.device)
    return torch.cat([routes, filler.to(routes.dtype)])


def unrouted(layout: RouteLayout, tokens: int) -> Tensor:
    """Returns so many rows of "no route", in `layout.dtype`."""
    return pad_routes(torch.empty(0, len(layout.moe_layers), layout.top_k, dtype=layout.dtype), tokens)


def no_route(routes: Tensor) -> int:
    """Returns the id that fills a row with no route, in the type of `routes`."""
    return 255 if routes.dtype == torch.uint8 else -1


def merge_routes(earlier: Tensor, later: Tensor) -> Tensor:
    """Returns the routes of a rollout that was resumed, or went on for another turn. Both are validated, from token 0.

    The engine routes the old tokens again when it prefills them, perhaps under new weights. Their log-probs came
    from the first routes, so those are kept.
    """
    if len(later) < len(earlier) or later.shape[1:] != earlier.shape[1:] or later.dtype != earlier.dtype:
        raise TimError(
            f"routes shaped {list(later.shape)} in {later.dtype} cannot continue {list(earlier.shape)} in "
            f"{earlier.dtype}: pass both through validate_routes, each from the first token of the prompt"
        )
    earlier = pad_routes(earlier, len(later))
    absent = (earlier == no_route(earlier)).all(-1, keepdim=True)
    return torch.where(absent, later, earlier)


def as_routes(routes: object, name: str) -> Tensor:
    """Returns a tensor, array or nested list of integers as a tensor."""
    try:
        # Engines hand out read-only arrays, which a tensor must not share.
        tensor = routes if isinstance(routes, Tensor) else torch.tensor(routes)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TimError(f"{name} are not a rectangular array of expert ids: {error}") from error
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TimError(f"{name} are {tensor.dtype}; expected integer expert ids")
    return tensor


def signed(routes: Tensor, layout: RouteLayout) -> Tensor:
    """Returns `routes` in a signed type, in which "no route" reads -1."""
    if routes.dtype == torch.uint8:
        wide = routes.short()
        is_expert = layout.top_k == 1 and layout.experts > 255
        if is_expert:
            return wide
        return wide.masked_fill_((routes == 255).all(-1, keepdim=True), -1)
    return routes if routes.dtype.is_signed else routes.long()


def bad_sites(routes: Tensor, layout: RouteLayout) -> Tensor:
    """Returns which rows of signed [..., top-k] are neither all -1, nor distinct experts that the model has."""
    columns = routes.movedim(-1, 0).contiguous()
    lowest = columns.amin(0)
    highest = columns.amax(0)
    bad = (lowest < 0) | (highest > min(layout.experts - 1, torch.iinfo(routes.dtype).max))
    for shift in range(1, layout.top_k):
        bad |= (columns[shift:] == columns[:-shift]).any(0)
    return bad & ((lowest != -1) | (highest != -1))


def check_experts(routes: Tensor, layout: RouteLayout, name: str, first: int = 0) -> None:
    """Raises for the first of the `bad_sites`. Tokens count from `first`."""
    bad = bad_sites(routes, layout)
    if bad.any():
        site = bad.nonzero()[0].tolist()
        raise TimError(
            f"{name} hold {routes[tuple(site)].tolist()} at {[first + site[0], *site[1:]]}, the last index being "
            f"the MoE layer; expected {layout.top_k} distinct experts from 0 to {layout.experts - 1}, "
            "or all -1 for no route"
        )
