"""The features that are on in a training worker: how each is undone, and what happens when one fails."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from verl.utils.device import get_device_id

from tim_adapters.patch import Original, install_methods, patch, uninstall_methods
from tim_adapters.verl.compat import BACKEND
from tim_adapters.verl.settings import SWITCHES
from tim_plugin import TimConfig, TimError
from tim_plugin.data.accumulator import Sums
from tim_plugin.log import logger


class Features:
    """A failure raises, unless `tim` lets the feature fall back to what veRL alone does."""

    def __init__(self, tim: TimConfig | None = None) -> None:
        self._optional = [switch for switch in SWITCHES if tim and tim.falls_back(switch)]
        self._undo: dict[str, ExitStack] = {}
        self._patches = ExitStack()
        self._failed: set[str] = set()
        self._skipped: set[str] = set()
        self._warned: set[str] = set()
        self._pass_has_failed: Callable[[], bool] | None = None

    @contextmanager
    def starting(self, feature: str) -> Iterator[ExitStack]:
        """The block switches `feature` on, and puts on the stack what switches it off."""
        try:
            yield self._undo.setdefault(feature, ExitStack())
        except TimError as error:
            self.fail(feature, error)

    def when_off(self, feature: str, callback: Callable[[], None]) -> None:
        """It is called at once, if it is not on."""
        if self.is_on(feature):
            self._undo[feature].callback(callback)
        else:
            callback()

    def attach(self, state: object, on: object, undo: ExitStack | None = None) -> None:
        """Applies `install_methods`, until `undo` closes, or else until all features end."""
        (self._patches if undo is None else undo).callback(uninstall_methods, state, on)
        install_methods(state, on)

    def is_on(self, feature: str) -> bool:
        return feature in self._undo

    def falls_back(self, feature: str) -> bool:
        return feature in self._optional

    def fail(self, feature: str, error: TimError) -> None:
        """The pass goes on. The feature ends when the ranks next agree, so that they stay in the same collectives."""
        if self._pass_has_failed and self._pass_has_failed():
            return
        self._warn(feature, error, "is off from now on")
        self._failed.add(feature)

    @contextmanager
    def excused_when(self, pass_has_failed: Callable[[], bool]) -> Iterator[None]:
        """A diagnosis skips the layers after an error. That says nothing about the features that they serve."""
        self._pass_has_failed = pass_has_failed
        try:
            yield
        finally:
            self._pass_has_failed = None

    def skip(self, feature: str, error: TimError) -> None:
        """The caller does without the feature for some rows, in a way that changes no collective."""
        self._warn(feature, error, "is left out for rows such as these")
        self._skipped.add(feature)

    def _warn(self, feature: str, error: TimError, outcome: str) -> None:
        if not self.falls_back(feature):
            raise error
        if (message := f"{feature} {outcome}") not in self._warned:
            self._warned.add(message)
            logger.warning("%s, and training goes on as in veRL alone: %s", message, error)

    def agree_before_passes(self, backend: Any) -> None:
        """Call this last of all, so that it comes before any feature's own part of a pass."""
        self.attach(self, on=backend)

    @patch(f"{BACKEND}.forward_backward_batch", expects=("data",))
    def _batch(self, original: Original, *args: object, **kwargs: object) -> object:
        """`auto`: before each pass, all ranks switch off a feature that has failed on any."""
        self.agree()
        return original(*args, **kwargs)

    def agree(self) -> None:
        """This is a collective over all ranks, unless nothing that could fall back is on."""
        candidates = list(filter(self.is_on, self._optional))
        if not candidates:
            return
        # On the host where veRL's group allows, which costs a GPU neither memory nor a wait.
        device = "cpu" if "gloo" in dist.get_backend() else get_device_id()
        failures = torch.tensor([feature in self._failed for feature in candidates], dtype=torch.int32, device=device)
        dist.all_reduce(failures)
        for feature, count in zip(candidates, failures.tolist(), strict=True):
            if count:
                self._failed.add(feature)
                self._undo.pop(feature).close()

    def drain(self) -> Sums:
        """Returns `fallback/` for each feature that has failed or was skipped since the last call, and `off/` for the
        first.
        """
        sums = {f"fallback/{feature}": 1.0 for feature in sorted(self._failed | self._skipped)}
        self._skipped = set()
        return sums | {f"off/{feature}": 1.0 for feature in sorted(self._failed)}

    def close(self) -> None:
        """Switch everything off, with no collective."""
        while self._undo:
            _, undo = self._undo.popitem()
            undo.close()
        self._patches.close()
