"""Judges what an engine computes with and is not sent: its copies of its own weights, and its constants."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tim_plugin.guard.weights.constants import ConstantCheck, has_to_stay
from tim_plugin.guard.weights.copies import Copy, CopyCheck, Status
from tim_plugin.guard.weights.entries import Mark, Role
from tim_plugin.guard.weights.faults import Fault, Kind, Reason
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.layouts import Outcome
from tim_plugin.guard.weights.names import is_constant
from tim_plugin.guard.weights.sharded import ShardedParam
from tim_plugin.guard.weights.sources import Parameters, may_be_copy


class Derived(NamedTuple):
    """It is verified if it has neither a fault nor a reason."""

    param: ShardedParam
    fault: Fault | None = None
    reason: Reason | None = None
    # Whether the engine is known to read it as it is now, so that its address matters.
    is_live: bool = False


class DerivedCheck:
    def __init__(self) -> None:
        self._copies = CopyCheck()
        self._constants = ConstantCheck()

    def copy(self) -> "DerivedCheck":
        other = DerivedCheck()
        other._copies = self._copies.copy()
        other._constants = self._constants.copy()
        return other

    def __call__(
        self,
        params: Sequence[ShardedParam],
        weights: Sequence[ShardedParam],
        ranks: Sequence[Fingerprint],
        version: int,
    ) -> list[Derived]:
        """It looks at `params`, which are not `weights`.

        A constant with no known start is left out, unless it is lost.
        """
        doubtful = {weight.memory for weight in weights if weight.outcome != Outcome.EQUAL}
        verified = {
            name for weight in weights if weight.memory not in doubtful for name in (weight.name, weight.memory)
        }
        parameters = [Parameters(rank.entries) for rank in ranks]
        self._copies.begin(parameters, version)
        sent = {name for weight in weights if weight.parts for name in (weight.name, weight.memory)}
        loaded = {_module(weight) for weight in weights if weight.parts}
        with_tables = {
            _module(param) for param in params if param.first.role == Role.BUFFER and is_constant(param.name)
        }
        found: list[Derived | None] = []
        for param in params:
            if copies := self._copies_in(param):
                found.append(_of_copies(param, copies, sent, verified))
            elif has_to_stay(param.name, param.first, loaded, with_tables):
                found.append(self._of_constant(param, parameters))
            else:
                found.append(_unless_changed(param, parameters))
        return [derived for derived in found if derived]

    def _copies_in(self, param: ShardedParam) -> dict[int, Copy]:
        if not param.first.sources and not may_be_copy(param.name, param.first):
            return {}
        return {rank: copy for rank, shard in param.shards.items() if (copy := self._copies(param.name, rank, shard))}

    def _of_constant(self, param: ShardedParam, parameters: Sequence[Parameters]) -> Derived | None:
        if lost := [rank for rank, shard in param.shards.items() if self._constants.is_lost(param.name, rank, shard)]:
            return Derived(param, Fault(Kind.LOST_CONSTANT, param.name, tuple(lost)))
        return _unless_changed(param, parameters)


def _module(param: ShardedParam) -> str:
    return param.name.rpartition(".")[0]


def _of_copies(
    param: ShardedParam, copies: dict[int, Copy], sent: Collection[str], verified: Collection[str]
) -> Derived:
    """A copy of weights that are not sent, as in a tower that the run does not use, is nobody's fault."""
    stale = {rank: copy for rank, copy in copies.items() if copy.status == Status.STALE}
    if any(source in sent for copy in stale.values() for source in copy.sources):
        first = next(iter(stale.values()))
        is_joined = all(copy.is_joined and copy.sources == first.sources for copy in stale.values())
        fault = Fault(Kind.STALE_COPY, param.name, tuple(stale), first.version, None, first.sources, is_joined)
        return Derived(param, fault)
    statuses = {copy.status for copy in copies.values()}
    if stale or Status.UNSURE in statuses or len(copies) < len(param.shards):
        return Derived(param, reason=Reason.TRANSFORMED, is_live=Mark.DERIVED in param.first.marks)
    if Status.REORDERED in statuses:
        return Derived(param, reason=Reason.REORDERED, is_live=True)
    is_verified = all(source in verified for copy in copies.values() for source in copy.sources)
    return Derived(param, reason=None if is_verified else Reason.TRANSFORMED, is_live=True)


def _unless_changed(param: ShardedParam, parameters: Sequence[Parameters]) -> Derived | None:
    """Standing still verifies only what cannot be a stale copy."""
    rank, first = next(iter(param.shards.items()))
    if first.role == Role.BUFFER:
        is_fixed = not (may_be_copy(param.name, first) and parameters[rank].are_under(param.name))
    else:
        is_fixed = is_constant(param.name)
    if is_fixed and len(param.ranks_marked(Mark.UNCHANGED)) == len(param.shards):
        return Derived(param, is_live=first.role == Role.BUFFER and is_constant(param.name))
    if is_fixed and not param.ranks_marked(Mark.CHANGED):
        return None
    return Derived(param, reason=Reason.UNKNOWN_ORIGIN)
